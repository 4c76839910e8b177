#pragma once

#include <memory>
#include <string_view>
#include <vector>

#include "forerun/token.h"
#include "text/bpe/spec.h"
#include "text/bpe/string_list.h"

namespace forerun::bpe {

// A parsed tokenizer.json. Its vocab and merges are kept compactly, since as JSON values they would take ten
// times the memory.
struct TokenizerFile {
  StringList spellings;    // the keys of model.vocab
  std::vector<Token> ids;  // its values
  StringList merges;       // each merge's left and right token, in order of rank

  std::shared_ptr<const nlohmann::json> rest;  // the whole file, with vocab and merges left empty

  Spec root() const { return {*rest, ""}; }
};

TokenizerFile parse_tokenizer_file(std::string_view text);

}  // namespace forerun::bpe
