#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <vector>

#include "base/notices.h"
#include "forerun/engine.h"
#include "io/link_rules.h"
#include "load/image_processor.h"
#include "text/chat/renderer.h"
#include "text/grammar.h"
#include "text/reply/rules.h"
#include "text/tokenizer.h"

namespace forerun {

// What a model's files say about text: its tokenizer, chat template, end tokens and recommended sampling.
// Threads may share one.
class ModelText {
 public:
  // `vocabulary` is the number of tokens that the weights have. Refuses a model that cannot read prompts of
  // `form`.
  ModelText(const ModelFiles& files, int vocabulary, const Notify& notify,
            const std::optional<std::string>& chat_template = {}, PromptForm form = PromptForm::kAny);

  // Lets prompts have images, and returns the tower with its placeholder token. Call it before the object is
  // shared.
  const TowerConfig& read_images(const VisionSpec& spec) {
    return images_.emplace(spec, need_tokenizer(), vocabulary_).spec().tower;
  }
  void allow_links(LinkRules rules) { link_rules_ = std::move(rules); }  // also before it is shared

  // Without a tokenizer, prompts must be token ids and completions have no text.
  const std::optional<Tokenizer>& tokenizer() const { return tokenizer_; }
  bool has_chat_template() const { return chat_template_.has_value(); }
  // The end tokens of config.json, generation_config.json, the tokenizer and the chat template together.
  const std::vector<Token>& eos_tokens() const { return eos_tokens_; }
  // The suppress_tokens of generation_config.json, which no answer may hold.
  const std::vector<Token>& suppressed_tokens() const { return suppressed_tokens_; }
  const SamplingParams& default_sampling() const { return default_sampling_; }
  bool samples_by_default() const { return samples_by_default_; }

  struct Prompt {
    std::vector<Token> tokens;  // at least one, all within the vocabulary
    PromptImages images;
  };

  // Reads the request's prompt and images. For a chat, it also fills in the reply's `rules`. A prompt that
  // cannot fit `max_length` is refused without tokenizing it, which could take seconds.
  Prompt encode(const Request& request, ReplyRules& rules, int max_length, const Notify& notify,
                bool only_counts = false, const std::stop_token& stop = {}) const;
  // For counting and showing tokens: it decodes no image.
  std::vector<Token> encode(const decltype(Request::prompt)& prompt) const;
  std::vector<Token> tokenize(const std::string& text, bool add_special_tokens) const;
  const Tokenizer& need_tokenizer() const;
  void check_tokens(const std::vector<Token>& tokens, const char* name) const;

  bool shows_tools() const { return chat_template_ && chat_template_->mentions("tools"); }
  // The special tokens that mark reasoning or tool calls, which grammars and parsers must see.
  const std::vector<Token>& markers() const { return markers_; }
  // Built on first use.
  const GrammarCompiler& grammars() const;

 private:
  // Derives the template's Syntax, and adds its end tokens to `eos`.
  void read_syntax(const ChatTemplate& chat_template, const Tokenizer& tokenizer, std::set<Token>& eos);

  int vocabulary_;
  std::optional<Tokenizer> tokenizer_;
  std::optional<ChatTemplate> chat_template_;
  std::unique_ptr<ChatRenderer> renderer_;  // null without a tokenizer or a template
  std::optional<ImageProcessor> images_;    // unset if the model reads only text
  LinkRules link_rules_;
  std::size_t token_cap_;  // a cap on tokenizing, far above the context, that bounds a request's memory
  std::vector<Token> eos_tokens_;
  std::vector<Token> suppressed_tokens_;
  SamplingParams default_sampling_;
  bool samples_by_default_ = false;
  std::vector<Token> markers_;
  mutable std::mutex grammars_mutex_;
  mutable std::optional<GrammarCompiler> grammars_;
};

}  // namespace forerun
