#pragma once

#include <memory>
#include <optional>
#include <string>

#include "io/model_files.h"

namespace forerun {

// Turns a conversation into a model's prompt, as apply_chat_template() in transformers does.
class ChatTemplate {
 public:
  // Nothing if the model has no template. chat_template.jinja and additional_chat_templates/ outrank
  // tokenizer_config.json. A template that does not parse fails in render(), so raw prompts still work.
  // A source that is `given` outranks them all, and must parse.
  static std::optional<ChatTemplate> load(const ModelFiles& files,
                                          const std::optional<std::string>& given = {});

  // `variables` is an object such as {"add_generation_prompt": true, "tools": [...]}; it may override the
  // special tokens. Given tools, a template named tool_use is preferred to the default. Thread-safe.
  std::string render(const Json& messages, const Json& variables) const;

  // Whether the source of any of the templates has this word.
  bool mentions(std::string_view word) const;
  std::string sources() const;  // all of them, joined

 private:
  struct Contents;
  explicit ChatTemplate(std::shared_ptr<const Contents> contents) : contents_(std::move(contents)) {}

  std::shared_ptr<const Contents> contents_;
};

}  // namespace forerun
