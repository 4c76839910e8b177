#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "io/files.h"

namespace forerun {

class ChatTemplate;

// How a model writes tool calls and reasoning. Each form has a Syntax.
enum class ToolForm {
  kUnknown,  // the template does not say, so the form is {"name": ..., "arguments": ...}
  kHermes,   // <tool_call> {"name": ..., "arguments": ...} </tool_call>
  kLlama,    // {"name": ..., "parameters": ...} as the whole answer
  kGranite,  // <|tool_call|> [{"name": ..., "arguments": ...}]
  kQwenXml,  // <tool_call> <function=...> <parameter=...> ... </parameter> </function> </tool_call>
  kGemma,    // <|tool_call>call:...{key:<|"|>...<|"|>}<tool_call|>
  kHarmony,  // <|channel|>commentary to=functions....<|message|>{...}<|call|>
};

enum class Thinking {
  kNever,
  kMayOpen,  // the model may start its answer with reasoning
  kIsOpen,   // the prompt has already opened the reasoning
};

// The state of reasoning at the end of `prompt`, whose last part is `begun`, the prefilled answer.
Thinking thinking_after(std::string_view prompt, std::string_view begun, const ChatTemplate& chat_template);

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
  ToolForm form = ToolForm::kUnknown;
  std::vector<Tool> tools;
  char answer_opener = 0;  // if not 0, the content's first byte after a preamble; see hold_preamble()

  const Tool* find(std::string_view name) const;
  // Whether text that looks like a call of `name`, with or without the opening tag, counts as a call.
  bool may_call(std::string_view name, bool has_open_tag) const;
};

}  // namespace forerun
