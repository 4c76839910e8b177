#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "forerun/request.h"
#include "text/reply/rules.h"

namespace forerun {

// All the constraints on a request's answer: its response format, its strict tools and its tool_choice.
struct ReplyStructure {
  struct Schema {
    std::shared_ptr<const Json> json;
    std::optional<std::string> tool;  // the tool whose arguments it describes; nullopt for the content
    bool is_strict = false;
  };

  std::shared_ptr<const Json> format;  // see format.h
  std::vector<Schema> schemas;         // what schema_at() in the format refers to
  std::shared_ptr<const Syntax> syntax;
  std::string gbnf_tag;    // for GBNF content: XGrammar's structural tag for answers without a call
  char answer_opener = 0;  // as in ReplyRules

  // The key in the cache of compiled grammars. Throws Error if the format and the schemas are too large.
  std::string key() const;
};

// Nullopt if the answer is unconstrained. `chat` may be null.
std::optional<ReplyStructure> structure_of(const ReplyRules& rules, const Chat* chat,
                                           const std::optional<Grammar>& grammar);

}  // namespace forerun
