#include "text/chat_template.h"

#include <nlohmann/json.hpp>

#include "base/fail.h"
#include "io/fields.h"
#include "text/builtin_templates.h"
#include "text/jinja/parser.h"
#include "text/jinja/renderer.h"
#include "text/special_tokens.h"
#include "text/utf8.h"

namespace forerun {
namespace {

using Sources = std::map<std::string, std::string>;  // by the template's name

constexpr int kMaxJsonDepth = 128;  // as deep as parse_json() goes

struct Program {
  jinja::Block block;
  std::string error;  // empty if it parsed
};

Sources read_template_files(const ModelFiles& files) {
  Sources sources;
  const auto read = [&](const char* name, const char* file) {
    if (files.has(file)) sources[name] = files.text(file);
  };
  read("default", "chat_template.jinja");
  read("default", "additional_chat_templates/default.jinja");
  read("tool_use", "additional_chat_templates/tool_use.jinja");
  return sources;
}

Sources read_config_templates(const ModelFiles& files, const char* file) {
  if (!files.has(file)) return {};
  const Json field = files.json(file).value("chat_template", Json());
  Sources sources;
  try {
    if (field.is_string()) {
      sources["default"] = field.get<std::string>();
    } else if (field.is_object()) {
      field.get_to(sources);
    } else {
      for (const Json& entry : field)
        entry.at("template").get_to(sources[entry.at("name").get<std::string>()]);
    }
  } catch (const Json::exception&) {
    fail("chat_template in {} must be a string or a list of objects with a name and a template",
         files.source(file));
  }
  return sources;
}

Sources read_builtin_template(const ModelFiles& files) {
  if (!files.has("config.json")) return {};
  const std::string_view source = builtin_template(string_at(files.json("config.json"), "model_type"));
  return source.empty() ? Sources() : Sources{{"default", std::string(source)}};
}

jinja::Value to_text(const std::string& text) {
  if (!is_valid_utf8(text)) fail("a string in the conversation is not valid UTF-8");
  return text;
}

jinja::Value to_value(const Json& json, int depth = 0) {
  if (depth > kMaxJsonDepth) fail("the conversation nests deeper than {} levels", kMaxJsonDepth);
  if (json.is_string()) return to_text(json.get_ref<const std::string&>());
  if (json.is_boolean()) return json.get<bool>();
  if (json.is_number_float()) return json.get<double>();
  if (json.is_number_unsigned() && json.get<uint64_t>() > INT64_MAX) {
    return {std::to_string(json.get<uint64_t>()), jinja::Kind::kHugeInt};
  }
  if (json.is_number()) return json.get<int64_t>();
  if (json.is_array()) {
    jinja::List items;
    for (const Json& item : json) items.push_back(to_value(item, depth + 1));
    return items;
  }
  if (json.is_object()) {
    jinja::Dict entries;
    for (const auto& [key, value] : json.items())
      entries.emplace_back(to_text(key), to_value(value, depth + 1));
    return entries;
  }
  return {};
}

Json parts_of(std::string_view content) {
  Json parts = Json::array();
  while (!content.empty()) {
    const std::string_view text = content.substr(0, content.find(kImageMark));
    parts.push_back(text.empty() ? Json{{"type", "image"}} : Json{{"type", "text"}, {"text", text}});
    content.remove_prefix(std::max<std::size_t>(text.size(), 1));
  }
  return parts.empty() ? Json::array({{{"type", "text"}, {"text", ""}}}) : parts;
}

jinja::Value messages_value(const Json& messages, bool needs_parts) {
  jinja::List values;
  for (const Json& message : messages) {
    const std::string_view content = string_at(message, "content");
    if (content.find(kImageMark) == std::string_view::npos &&
        !(needs_parts && message.contains("content") && message["content"].is_string())) {
      values.push_back(to_value(message, 1));
      continue;
    }
    Json changed = message;
    changed["content"] = parts_of(content);
    values.push_back(to_value(changed, 1));
  }
  return values;
}

// Some templates of vision models drop or refuse a content that is a string.
bool needs_parts(const ChatTemplate& chat_template) {
  const auto shows = [&](const Json& content) {
    try {
      const Json messages = Json::array({{{"role", "user"}, {"content", content}}});
      return chat_template.render(messages, {}).find("Probed.") != std::string::npos;
    } catch (const Error&) {
      return false;
    }
  };
  return chat_template.mentions("image") && !shows("Probed.") && shows(parts_of("Probed."));
}

}  // namespace

struct ChatTemplate::Contents {
  std::map<std::string, Program> programs;
  std::string sources;
  jinja::Dict defaults;
  bool needs_parts = false;
};

std::optional<ChatTemplate> ChatTemplate::load(const ModelFiles& files,
                                               const std::optional<std::string>& given) {
  Sources sources = given ? Sources{{"default", *given}} : read_template_files(files);
  for (const char* file : {"chat_template.json", "tokenizer_config.json"}) {
    if (sources.empty()) sources = read_config_templates(files, file);
  }
  if (sources.empty()) sources = read_builtin_template(files);
  if (sources.empty()) return std::nullopt;

  auto contents = std::make_shared<Contents>();
  for (auto& [name, source] : sources) {
    if (source.starts_with(kByteOrderMark)) source.erase(0, kByteOrderMark.size());
    contents->sources += source + '\n';
    Program& program = contents->programs[name];
    try {
      program.block = jinja::parse(source);
    } catch (const Error& error) {
      if (given) fail("--chat-template: {}", error.what());
      program.error = error.what();
    }
  }
  contents->defaults = {{"tools", {}}, {"documents", {}}, {"add_generation_prompt", false}};
  for (const auto& [name, token] : read_special_tokens(files)) jinja::put(contents->defaults, name, token);
  contents->needs_parts = needs_parts(ChatTemplate(contents));
  return ChatTemplate(std::move(contents));
}

const std::string& ChatTemplate::sources() const { return contents_->sources; }

std::string ChatTemplate::render(const Json& messages, const Json& variables) const {
  if (!messages.is_array()) fail("messages is {} where a list belongs", messages.type_name());
  if (!variables.is_object() && !variables.is_null()) {
    fail("the chat template's variables are {} where an object belongs", variables.type_name());
  }
  const auto& programs = contents_->programs;
  const bool has_tools = variables.contains("tools") && !variables["tools"].is_null();
  const auto chosen = programs.find(has_tools && programs.contains("tool_use") ? "tool_use" : "default");
  if (chosen == programs.end()) fail("the model has no chat template named 'default'; pass a raw prompt");
  const Program& program = chosen->second;
  if (!program.error.empty()) fail("chat template: {}", program.error);
  try {
    jinja::Dict values = contents_->defaults;
    for (const auto& [name, value] : variables.items()) jinja::put(values, name, to_value(value));
    jinja::put(values, "messages", messages_value(messages, contents_->needs_parts));
    return jinja::render(program.block, values);
  } catch (const Error& error) {
    fail("chat template: {}", error.what());
  }
}

}  // namespace forerun
