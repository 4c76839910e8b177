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
  kMayOpen,  // at the start of the answer
  kIsOpen,   // by the prompt
};

// `begun` is the part of the answer that ends the prompt.
Thinking thinking_after(std::string_view prompt, std::string_view begun, const ChatTemplate& chat_template);

struct Tool {
  std::string name;
  std::shared_ptr<const Json> parameters;  // a JSON schema
  bool is_strict = false;
};

// From OpenAI's `tools`. Entries without a name are left to the template.
std::vector<Tool> read_tools(const Json& tools);

// What one answer may hold beside content.
struct ReplyRules {
  Thinking thinking = Thinking::kNever;
  ToolForm form = ToolForm::kUnknown;
  std::vector<Tool> tools;
  char answer_opener = 0;  // if not 0, words may come before content that starts with it; see hold_preamble()

  const Tool* find(std::string_view name) const;
  // Whether what looks like a call of `name` is one. `has_mark` says that the form's opening tag came first.
  bool may_call(std::string_view name, bool has_mark) const;
};

}  // namespace forerun
