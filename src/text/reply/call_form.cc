#include "text/reply/call_form.h"

#include <fmt/core.h>

#include <nlohmann/json.hpp>

#include "io/blanks.h"
#include "text/reply/mark.h"

namespace forerun {
namespace {

using Kind = ArgumentStyle::Kind;

constexpr const char* kToolCall = "<tool_call>";

// Leaves out marks that are only blanks and punctuation, which may stand anywhere between calls.
std::vector<std::string_view> significant(std::initializer_list<std::string_view> marks) {
  std::vector<std::string_view> kept;
  for (const std::string_view mark : marks) {
    if (mark.find_first_not_of(" \t\r\n,;") != std::string_view::npos) kept.push_back(trimmed(mark));
  }
  return kept;
}

// As Jinja's tojson writes it, with a space after each colon and comma.
std::string spaced_json(const Json& value, std::string_view colon = ": ") {
  if (!value.is_structured()) return dump_json(value);
  std::string text;
  for (const auto& entry : value.items()) {
    if (!text.empty()) text += ", ";
    if (value.is_object()) text.append(colon == "=" ? entry.key() : dump_json(entry.key())).append(colon);
    text += spaced_json(entry.value());
  }
  return fmt::format(fmt::runtime(colon == "=" ? "({})" : value.is_object() ? "{{{}}}" : "[{}]"), text);
}

std::string write_arguments(const ArgumentStyle& style, const Json& arguments) {
  if (style.kind != Kind::kTags) return spaced_json(arguments, style.kind == Kind::kPython ? "=" : ": ");
  const char* padding = style.pads_values ? "\n" : "";
  std::string text;
  for (const auto& [key, value] : arguments.items()) {
    text += fmt::format("{1}{0}{2}{0}{3}{0}", padding, with_field(style.key_tag, kKeyField, key),
                        value.is_string() ? value.get<std::string>() : spaced_json(value), style.value_end);
  }
  return text;
}

}  // namespace

bool CallForm::starts_bare() const { return significant({open, call_open, lead}).empty(); }
bool CallForm::lead_opens() const { return !lead.empty() && significant({open, call_open}).empty(); }
std::vector<std::string_view> CallForm::openers() const { return significant({open, call_open, separator}); }

std::vector<std::string_view> CallForm::closers() const {
  return significant({call_close, close, postamble, is_json() ? "" : std::string_view(foot),
                      is_json() ? "</tool_call>" : ""});
}

const CallForm& CallForm::named_form() const {
  static const CallForm qwen = qwen_xml_form();
  return is_json() ? qwen : *this;
}

CallForm bare_json_form(std::string_view arguments_key) {
  return {.head = fmt::format(R"({{"name": "{}", "{}": )", kNameField, arguments_key),
          .foot = "}",
          .name_key = "name",
          .arguments_key = std::string(arguments_key)};
}

CallForm hermes_form() {
  CallForm form = bare_json_form("arguments");
  form.call_open = "<tool_call>\n";
  form.call_close = "\n</tool_call>";
  return form;
}

// Granite 3.1 starts its answer with <tool_call> too, though it is prompted with <|tool_call|>.
CallForm granite_form() {
  CallForm form = bare_json_form("arguments");
  form.open = "<|tool_call|>";
  form.other_open = kToolCall;
  form.separator = ", ";
  form.is_list = true;
  return form;
}

CallForm qwen_xml_form() {
  return {.call_open = "<tool_call>\n",
          .lead = "<function=",
          .head = fmt::format("{}>\n", kNameField),
          .foot = "\n</function>",
          .call_close = "\n</tool_call>",
          .style = {.kind = Kind::kTags,
                    .key_tag = fmt::format("<parameter={}>", kKeyField),
                    .value_end = "</parameter>",
                    .pads_values = true}};
}

CallForm gemma_form() {
  return {.call_open = "<|tool_call>",
          .lead = "call:",
          .head = {kNameField},
          .call_close = "<tool_call|>",
          .separator = "",
          .style = {.kind = Kind::kBareKeys, .quote = R"(<|"|>)"}};
}

CallForm python_form() {
  return {.open = "<|tool_call_start|>",
          .head = {kNameField},
          .separator = ", ",
          .close = "<|tool_call_end|>",
          .style = {.kind = Kind::kPython},
          .is_list = true};
}

std::string write_calls(const CallForm& form, const Json& calls) {
  std::string text;
  for (const Json& call : calls) {
    const Json& function = call.value("function", Json()).is_object() ? call["function"] : call;
    const Json& arguments = function["arguments"];
    const std::string name = function["name"];
    const std::string quoted = dump_json(name);
    text += fmt::format(
        "{}{}{}{}{}{}{}", text.empty() ? "" : form.separator, form.call_open, form.lead,
        with_field(form.head, kNameField, form.is_json() ? quoted.substr(1, quoted.size() - 2) : name),
        arguments.is_string() ? arguments.get<std::string>() : write_arguments(form.style, arguments),
        form.foot, form.call_close);
  }
  return form.open + (form.is_list ? "[" + text + "]" : text) + form.close;
}

}  // namespace forerun
