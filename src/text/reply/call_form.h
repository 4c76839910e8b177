#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "io/files.h"
#include "text/reply/argument_style.h"

namespace forerun {

// How a model writes tool calls, as marks (see mark.h) around their arguments:
//
//   series = open  call  (separator  call)*  close
//   call   = call_open  lead  head  ARGUMENTS  foot  call_close
//
// Any mark but the head may be empty. The marks keep the template's white space.
struct CallForm {
  std::string open;
  std::string call_open;  // ends with a tag
  std::string lead;       // the text between that tag and the head, such as <function=
  std::string head;       // from the name, or from an id before it; or from the brace of a JSON call
  std::string foot;       // the rest of a JSON call; with tagged arguments, the tag that ends them
  std::string call_close;
  std::string separator = "\n";
  std::string close;
  ArgumentStyle style;
  // The keys of a JSON call, which is one object that holds the name and the arguments. Empty for other
  // calls.
  std::string name_key;
  std::string arguments_key;
  bool is_list = false;    // square brackets enclose the calls, between `open` and `close`
  bool is_single = false;  // the template takes only one call in a message
  std::string other_open;  // a mark that a model may write instead of `open`, at the start of its answer
  std::string postamble;   // text that the template puts after the last call, with no end token before it

  bool is_json() const { return !name_key.empty(); }
  // Whether no mark comes before the first call. Such a call counts only at the start of the answer.
  bool starts_bare() const;
  // The marks, without blanks at their ends, that announce a call and that follow one.
  std::vector<std::string_view> openers() const;
  std::vector<std::string_view> closers() const;
  // Whether the lead is the only mark before the first call.
  bool lead_opens() const;
  // The form in which to read a call that starts with a lead or a name: this one, or Qwen's XML if this one
  // is JSON. Models that should write JSON calls slip into that XML.
  const CallForm& named_form() const;
  // `name` as it stands in the head's name field, which in a JSON call is inside a string.
  std::string spelled_name(const std::string& name) const;
};

// The forms that a template gets if it only mentions their marks and does not write calls.
CallForm bare_json_form(std::string_view arguments_key);
CallForm hermes_form();
CallForm granite_form();
CallForm qwen_xml_form();
CallForm gemma_form();
CallForm python_form();

// Writes the `tool_calls` of a message that has passed normalize_messages(), as a model of this form would.
std::string write_calls(const CallForm& form, const Json& calls);

// The object with a call's name and arguments: its "function" in OpenAI's form, or else the call itself.
auto& function_of(auto& call) {
  return call.contains("function") && call["function"].is_object() ? call["function"] : call;
}

}  // namespace forerun
