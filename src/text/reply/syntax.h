#pragma once

#include <memory>
#include <string>
#include <vector>

#include "text/reply/call_form.h"

namespace forerun {

// The call ids that a chat template needs.
enum class IdForm {
  kAny,
  kNineCharacters,  // nine letters or digits, as Mistral's templates demand
  kNamed,           // functions.NAME:INDEX, because Kimi's templates write the id instead of the name
};

std::string named_call_id(std::string_view name, int index);

// How a model writes reasoning, content and tool calls. The parser and the grammar both follow it.
struct Syntax {
  bool is_harmony = false;  // gpt-oss's channels, which have a parser and a grammar of their own
  bool may_think = false;
  std::string think_open = "<think>";
  std::string think_close = "</think>";
  // The closing mark of reasoning is also how every prompt ends, as in <|end|><|begin|>assistant.
  bool prompts_end_with_think_close = false;
  std::string content_open;  // most templates put no marks around the content
  std::string content_close;
  CallForm calls = bare_json_form("arguments");
  bool writes_calls = true;  // the template shows the calls of earlier turns
  IdForm id_form = IdForm::kAny;
  std::vector<std::string> ends;  // tokens that end an answer, whatever the model's files say
  // Notes on what the template writes and the parser cannot read back. Empty if there is nothing to say.
  std::string calls_note;
  std::string reasoning_note;

  // All the marks, joined. The parser and the grammar must see the special tokens that occur in them.
  std::string marks() const;
};

// The syntaxes that a template's source can give away by mentioning their marks.
enum class ToolForm {
  kUnknown,  // {"name": ..., "arguments": ...} as the whole answer
  kHermes,   // <tool_call> {"name": ..., "arguments": ...} </tool_call>
  kLlama,    // {"name": ..., "parameters": ...} as the whole answer
  kGranite,  // <|tool_call|> [{"name": ..., "arguments": ...}]
  kQwenXml,  // <tool_call> <function=...> <parameter=...> ... </parameter> </function> </tool_call>
  kGemma,    // <|tool_call>call:...{key:<|"|>...<|"|>}<tool_call|>
  kPython,   // <|tool_call_start|>[name(key="...")]<|tool_call_end|>
  kHarmony,  // <|channel|>commentary to=functions....<|message|>{...}<|call|>
};

const std::shared_ptr<const Syntax>& syntax_of(ToolForm form);
// The first form whose marks all occur in a template's `source`.
ToolForm form_mentioned_in(std::string_view source);

}  // namespace forerun
