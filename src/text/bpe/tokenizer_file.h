#pragma once

#include <memory>
#include <string_view>
#include <vector>

#include "forerun/token.h"
#include "text/bpe/spec.h"
#include "text/bpe/string_list.h"

namespace forerun::bpe {

// The content of tokenizer.json. Its two large tables never become JSON values, which would take ten times
// the memory.
struct TokenizerFile {
  StringList spellings;    // the keys of model.vocab
  std::vector<Token> ids;  // its values
  StringList merges;       // left, right, left, right, ... from the first rank on

  std::shared_ptr<const nlohmann::json> rest;  // everything, with those tables left empty

  Spec root() const { return {*rest, ""}; }
};

TokenizerFile parse_tokenizer_file(std::string_view text);

}  // namespace forerun::bpe
