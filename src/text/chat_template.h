#pragma once

#include <memory>
#include <optional>
#include <string>

#include "io/model_files.h"

namespace forerun {

// Stands for an image in a message's content, which the template then gets as a list of parts. UTF-8 never
// has this byte, so a client's text cannot pose as an image.
inline constexpr char kImageMark = '\xFF';

// Turns a conversation into a model's prompt, as apply_chat_template() in transformers does.
class ChatTemplate {
 public:
  // Nullopt if the model has no template. chat_template.jinja and additional_chat_templates/ come first, then
  // chat_template.json, tokenizer_config.json and builtin_template(). A template that does not parse fails
  // only in render(), so raw prompts still work. A `given` template overrides them all, and must parse.
  static std::optional<ChatTemplate> load(const ModelFiles& files,
                                          const std::optional<std::string>& given = {});

  // `variables` is an object such as {"add_generation_prompt": true, "tools": [...]}; it may override the
  // special tokens. Given tools, a template named tool_use is preferred to the default. Thread-safe.
  std::string render(const Json& messages, const Json& variables) const;

  // Whether the source of any of the model's templates contains `word`.
  bool mentions(std::string_view word) const { return sources().find(word) != std::string::npos; }
  const std::string& sources() const;  // the sources of all the templates, joined

 private:
  struct Contents;
  explicit ChatTemplate(std::shared_ptr<const Contents> contents) : contents_(std::move(contents)) {}

  std::shared_ptr<const Contents> contents_;
};

}  // namespace forerun
