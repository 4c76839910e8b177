#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "forerun/request.h"
#include "text/reply/rules.h"

namespace forerun {

// All that a request demands of its answer.
struct ReplyStructure {
  struct Schema {
    std::shared_ptr<const Json> json;
    std::optional<std::string> tool;  // whose arguments it describes, or else it is the content's
    bool is_strict = false;
  };

  std::shared_ptr<const Json> format;  // see format.h
  std::vector<Schema> schemas;         // that the format refers to
  ToolForm form = ToolForm::kUnknown;
  std::string
      gbnf_tag;  // if the content has a GBNF grammar, XGrammar's structural tag for answers without a call
  char answer_opener = 0;  // as in ReplyRules

  // Equal for equal demands. Throws Error if they are too large.
  std::string key() const;
};

// Nothing if the answer is free. `chat` may be null.
std::optional<ReplyStructure> structure_of(const ReplyRules& rules, const Chat* chat,
                                           const std::optional<Grammar>& grammar);

}  // namespace forerun
