#include "protocol/vllm_options.h"

#include <nlohmann/json.hpp>

#include "base/fail.h"
#include "state/draft_tree.h"

namespace forerun {
namespace {

bool has_jinja_tags(const std::string& text) {
  return text.find("{{") != std::string::npos || text.find("{%") != std::string::npos;
}

// Builds a template that picks `with_tools` if there are tools, as transformers does. The text is unchanged:
// Jinja drops the newline after a tag, and would have dropped each template's final newline.
std::string join_chat_templates(const std::string& plain, const std::string& with_tools) {
  const auto body = [](const std::string& text) {
    return text.substr(0, text.size() - text.ends_with('\n'));
  };
  return "{% if tools is none %}\n" + body(plain) + "{% else %}\n" + body(with_tools) + "{% endif %}";
}

// `json` is a chat_template.json, a tokenizer_config.json, or the value of their chat_template field.
std::string chat_template_in(const Json& json, const std::string& source) {
  const Json config = json.is_object() ? json : Json{{"chat_template", json}};
  const Fields fields(config, source + " is JSON, and its ");
  const Json* field = fields.find("chat_template");
  if (field == nullptr || field->is_primitive()) return fields.required_text("chat_template");
  Json by_name = field->is_object() ? *field : Json::object();
  if (field->is_array()) {
    for (const Fields& entry : fields.objects("chat_template"))
      by_name[entry.required_text("name")] = entry.required_text("template");
  }
  const Fields named(by_name, source + " is JSON, and its chat template ");
  const std::string plain = named.required_text("default");
  const std::optional<std::string> with_tools = named.text("tool_use");
  return with_tools ? join_chat_templates(plain, *with_tools) : plain;
}

}  // namespace

// A drafter's method is detected from its tensors, so `method` matters only without a `model`.
void read_speculative_config(const Json& config, const std::string& name, EngineOptions& options) {
  if (!config.is_object()) fail("{} is {}, but must be a JSON object", name, quote(config));
  const Fields fields(config, name + ": ");
  const std::string method = fields.text("method").value_or("");
  const std::string model = fields.text("model").value_or("");
  if (method.starts_with("ngram") || method == "suffix" || model == "ngram" || model == "[ngram]") {
    options.draft = "lookup";
  } else if (!model.empty()) {
    options.draft = model;
  } else if (method.ends_with("mtp")) {
    options.draft = "mtp";
  } else if (!method.empty()) {
    fields.refuse("model", fmt::format("the folder or hub id of the {} drafter", method));
  }
  options.draft_tokens = fields.integer("num_speculative_tokens");
  if (options.draft_tokens >= kMaxNodes) {
    options.draft_tokens = kMaxNodes - 1;
    options.on_notice(fmt::format("{}: num_speculative_tokens is lowered to {}", name, kMaxNodes - 1));
  }
  for (const auto& [key, value] : config.items()) {
    if (key != "method" && key != "model" && key != "num_speculative_tokens")
      options.on_notice(fmt::format("{}: {} is ignored, since the engine chooses that itself", name, key));
  }
}

std::string read_chat_template(const std::string& given) {
  const bool is_path = !has_jinja_tags(given);
  if (is_path && !is_present(given)) {
    fail(
        "the chat template {} is not a file; give a Jinja or JSON file, or the template's text, since "
        "there are no built-in templates",
        given);
  }
  const std::string source = is_path ? given : "the chat template";
  std::string text = is_path ? read_file(given) : given;
  check_is_text(text, source);
  const std::string json = repair_python_json(text);
  if ((is_path && given.ends_with(".json")) || Json::accept(json))
    text = chat_template_in(parse_json(json, source), source);
  if (!has_jinja_tags(text)) fail("{} has no Jinja tags, so it is not a chat template", source);
  return text;
}

}  // namespace forerun
