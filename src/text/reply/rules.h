#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "io/files.h"
#include "text/reply/syntax.h"

namespace forerun {

enum class Thinking {
  kNever,
  kMayOpen,  // the model may start its answer with reasoning
  kIsOpen,   // the prompt has already opened the reasoning
};

// The state of reasoning at the end of `prompt`, whose last part is `begun`, the prefilled answer.
Thinking thinking_after(std::string_view prompt, std::string_view begun, const Syntax& syntax);

struct Tool {
  std::string name;
  std::shared_ptr<const Json> parameters;  // a JSON schema
  bool is_strict = false;
};

// Reads OpenAI's `tools`. Entries without a name are skipped, and left for the template to handle.
std::vector<Tool> read_tools(const Json& tools);

// How to parse one answer: the reasoning and tool calls that it may hold besides content.
struct ReplyRules {
  Thinking thinking = Thinking::kNever;
  std::shared_ptr<const Syntax> syntax = syntax_of(ToolForm::kUnknown);
  std::vector<Tool> tools;
  char answer_opener = 0;  // if not 0, the content's first byte after a preamble; see hold_preamble()
  int earlier_calls = 0;   // the tool calls in the conversation so far

  const Tool* find(std::string_view name) const;
  // Whether text that looks like a call of `name`, with or without the opening tag, counts as a call.
  // `is_checked` says that a strict tool's grammar covers it even without that tag.
  bool may_call(std::string_view name, bool has_open_tag, bool is_checked) const;
};

}  // namespace forerun
