#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "forerun/token.h"
#include "text/bpe/hash_index.h"
#include "text/bpe/string_list.h"

namespace forerun::bpe {

// A one-to-one map between token strings (spellings) and ids. The ids may have gaps.
class Vocabulary {
 public:
  // ids[i] belongs to spellings[i]. A repeated spelling or id is refused.
  Vocabulary(StringList spellings, std::vector<Token> ids);

  std::optional<Token> find(std::string_view spelling) const;
  std::optional<std::string_view> spelling(Token id) const;

  int count() const { return static_cast<int>(ids_.size()); }
  Token end() const { return static_cast<Token>(entry_of_id_.size()); }  // highest id + 1

 private:
  StringList spellings_;
  std::vector<Token> ids_;
  std::vector<std::int32_t> entry_of_id_;
  HashIndex entry_of_spelling_;
};

}  // namespace forerun::bpe
