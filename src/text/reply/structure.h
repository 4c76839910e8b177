#pragma once

#include <optional>
#include <string>
#include <vector>

#include "forerun/request.h"
#include "text/reply/rules.h"

namespace forerun {

constexpr std::size_t kMaxGrammarBytes = 1 << 20;

// All that a request demands of its answer, as one of XGrammar's structural tags.
struct ReplyStructure {
  std::string tag;
  std::vector<std::string> gaps;  // what the tag does not enforce
  bool is_strict = false;
};

// Nothing if the answer is free. `chat` may be null.
std::optional<ReplyStructure> structure_of(const ReplyRules& rules, const Chat* chat,
                                           const std::optional<Grammar>& grammar);

}  // namespace forerun
