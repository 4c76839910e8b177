#include "text/reply/call_form.h"

#include <fmt/format.h>

#include <nlohmann/json.hpp>
#include <utility>

#include "io/blanks.h"
#include "text/reply/mark.h"

namespace forerun {
namespace {

using Kind = ArgumentStyle::Kind;

// Leaves out marks that are only blanks and punctuation, which may stand anywhere between calls.
std::vector<std::string_view> significant(std::initializer_list<std::string_view> marks) {
  std::vector<std::string_view> kept;
  for (const std::string_view mark : marks) {
    if (mark.find_first_not_of(" \t\r\n,;") != std::string_view::npos) kept.push_back(trimmed(mark));
  }
  return kept;
}

// Writes a value with a space after each colon and comma, as Jinja's tojson does.
void append_value(std::string& text, const ArgumentStyle& style, const Json& value) {
  const bool is_bare = style.kind == Kind::kBareKeys;
  if (is_bare && value.is_string()) {
    text.append(style.quote).append(value.get_ref<const std::string&>()).append(style.quote);
  } else if (!value.is_structured()) {
    text += dump_json(value);
  } else {
    text += value.is_array() ? '[' : '{';
    const char* separator = "";
    for (const auto& [key, item] : value.items()) {
      text += std::exchange(separator, is_bare ? "," : ", ");
      if (value.is_object()) text += is_bare ? key + ":" : dump_json(key) + ": ";
      append_value(text, style, item);
    }
    text += value.is_array() ? ']' : '}';
  }
}

void append_arguments(std::string& text, const ArgumentStyle& style, const Json& arguments) {
  const char* separator = "";
  if (arguments.is_string()) {
    text += arguments.get_ref<const std::string&>();
  } else if (style.kind == Kind::kPython) {
    text += '(';
    for (const auto& [key, value] : arguments.items())
      append_value(text.append(std::exchange(separator, ", ")).append(key).append("="), style, value);
    text += ')';
  } else if (style.kind == Kind::kTags) {
    const char* padding = style.pads_values ? "\n" : "";
    for (const auto& [key, value] : arguments.items()) {
      text.append(std::exchange(separator, padding))
          .append(with_field(style.key_tag, kKeyField, key))
          .append(padding);
      if (value.is_string()) {
        text += value.get_ref<const std::string&>();
      } else {
        append_value(text, style, value);
      }
      text.append(padding).append(style.value_end);
    }
  } else {
    append_value(text, style, arguments);
  }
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

std::string CallForm::spelled_name(const std::string& name) const {
  const std::string quoted = dump_json(name);
  return is_json() ? quoted.substr(1, quoted.size() - 2) : name;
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
  form.other_open = "<tool_call>";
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

// It only appends, since arguments may take megabytes.
std::string write_calls(const CallForm& form, const Json& calls) {
  std::string text = form.open + (form.is_list ? "[" : "");
  for (const Json& call : calls) {
    const Json& function = function_of(call);
    if (&call != &calls.front()) text += form.separator;
    text +=
        form.call_open + form.lead + with_field(form.head, kNameField, form.spelled_name(function["name"]));
    append_arguments(text, form.style, function["arguments"]);
    text += form.foot + form.call_close;
  }
  text += (form.is_list ? "]" : "") + form.close;
  return text;
}

}  // namespace forerun
