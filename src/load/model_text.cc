#include "load/model_text.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>

#include "base/fail.h"
#include "image/decode.h"
#include "io/fields.h"
#include "io/link_reader.h"
#include "models/decoder_spec.h"
#include "runtime/tokenized_request.h"
#include "text/derive/derive_syntax.h"
#include "text/special_tokens.h"

namespace forerun {
namespace {

// Real tokenizers add a few tokens, such as one for padding, that the weights lack.
constexpr int kSpareTokens = 64;
constexpr std::size_t kMinTokenCap = 1 << 21;
constexpr std::size_t kLongestToken = 256;  // in bytes; the longest real tokens are runs of spaces or dashes

void read_tokens(const Fields& fields, const char* key, std::set<Token>& tokens) {
  const Json* listed = fields.find(key);
  if (listed == nullptr) return;
  for (const Json& entry : *listed) {  // a number iterates as a list of one
    const std::optional<int> token = as_integer(entry);
    if (!token) fields.refuse(key, "a token id or a list of them");
    tokens.insert(*token);
  }
}

}  // namespace

ModelText::ModelText(const ModelFiles& files, int vocabulary, const Notify& notify,
                     const std::optional<std::string>& chat_template, PromptForm form)
    : vocabulary_(vocabulary), chat_template_(ChatTemplate::load(files, chat_template)) {
  const Json model_config = files.json("config.json");
  const Json text_config = text_config_of(model_config);
  const Fields model_fields(text_config, files.source("config.json") + ": ");
  const std::size_t positions = std::max(model_fields.integer("max_position_embeddings").value_or(0), 0);
  token_cap_ = std::max(kMinTokenCap, 2 * positions);
  std::set<Token> eos;
  read_tokens(model_fields, "eos_token_id", eos);

  if (const char* name = "generation_config.json"; files.has(name)) {
    const Json config = files.json(name);
    const Fields fields(config, files.source(name) + ": ");
    read_tokens(fields, "eos_token_id", eos);
    std::set<Token> suppressed;
    read_tokens(fields, "suppress_tokens", suppressed);
    // Like transformers, ignore ids outside the vocabulary.
    suppressed_tokens_.assign(suppressed.lower_bound(0), suppressed.lower_bound(vocabulary));
    default_sampling_.repetition_penalty =
        static_cast<float>(fields.number("repetition_penalty").value_or(1));
    samples_by_default_ = fields.flag("do_sample").value_or(false);
    if (samples_by_default_) {
      default_sampling_.temperature = static_cast<float>(fields.number("temperature").value_or(1));
      default_sampling_.top_k = fields.integer("top_k").value_or(0);
      default_sampling_.top_p = static_cast<float>(fields.number("top_p").value_or(1));
      default_sampling_.min_p = static_cast<float>(fields.number("min_p").value_or(0));
    }
    try {
      check_sampling(default_sampling_);
    } catch (const Error& error) {
      fail("{}: {}", files.source(name), error.what());
    }
  }

  tokenizer_ = Tokenizer::load(files);
  if (tokenizer_) {
    const Tokenizer& tokenizer = *tokenizer_;
    if (tokenizer.size() > vocabulary + kSpareTokens) {
      notify(
          fmt::format("{} has {} tokens, but the model has only {}; check that it is this model's tokenizer",
                      files.source(Tokenizer::file_among(files).value_or("")), tokenizer.size(), vocabulary));
    }
    if (const auto token = tokenizer.find(read_special_tokens(files)["eos_token"])) eos.insert(*token);
    if (chat_template_) read_syntax(*chat_template_, tokenizer, eos);
  } else {
    notify(fmt::format("{} has no tokenizer{}, so prompts must be token ids and answers have no text",
                       files.path().string(), std::filesystem::is_directory(files.path()) ? ".json" : ""));
  }
  eos_tokens_.assign(eos.begin(), eos.end());
  if (form != PromptForm::kAny) need_tokenizer();
  if (form == PromptForm::kChat && !has_chat_template())
    fail("the model has no chat template; use --raw, or a model that was tuned for chat");
}

void ModelText::read_syntax(const ChatTemplate& chat_template, const Tokenizer& tokenizer,
                            std::set<Token>& eos) {
  std::vector<std::string> end_tokens;
  for (const Token token : eos) {
    if (std::string text = tokenizer.bytes_of(token); !text.empty()) end_tokens.push_back(std::move(text));
  }
  const std::shared_ptr<const Syntax> syntax = derive_syntax(chat_template, end_tokens);
  renderer_ = std::make_unique<ChatRenderer>(chat_template, syntax, tokenizer);
  for (const std::string& end : syntax->ends) {
    if (const auto token = tokenizer.find(end)) eos.insert(*token);
  }
  const std::string marks = syntax->marks();
  for (const std::string& text : tokenizer.added_tokens()) {
    const Token token = tokenizer.find(text).value_or(-1);
    if (tokenizer.is_special(token) && !eos.contains(token) && marks.find(text) != std::string::npos)
      markers_.push_back(token);
  }
}

std::vector<Token> ModelText::encode(const decltype(Request::prompt)& prompt) const {
  ReplyRules unasked;
  return encode({prompt}, unasked, INT_MAX, [](const std::string&) {}, true).tokens;
}

ModelText::Prompt ModelText::encode(const Request& request, ReplyRules& rules, int max_length,
                                    const Notify& notify, bool only_counts,
                                    const std::stop_token& stop) const {
  const auto& prompt = request.prompt;
  if (!images_ && !request.images.empty())
    fail(
        "the request has images, but this model reads only text, or runs without its vision tower; see "
        "docs/images.md");
  std::optional<ImageCollector> collector;
  std::size_t taken = 0;  // of request.images
  LinkReader links(link_rules_, {kMaxPictureBytes}, stop);
  AddImage add_image;
  if (images_) {
    const auto most_tokens = static_cast<int>(std::min<std::size_t>(max_length, token_cap_));
    add_image = [&, &own = collector.emplace(*images_, request.cache_salt, most_tokens, only_counts)](
                    std::optional<std::string> file) {
      if (!file && taken == request.images.size()) fail("it has no data; send the file as a data URL");
      own.add(links.file_of(file ? *std::move(file) : request.images[taken++]));
    };
  }
  const auto tokenize_prompt = [&](PromptText own, bool add_special_tokens) {
    if (images_) images_->add_margins(own);
    const auto& [text, plain_offsets] = own;
    if (text.size() / kLongestToken > static_cast<std::size_t>(max_length)) {
      throw PromptTooLong(
          fmt::format("the prompt is too long: it has {} bytes, and the context holds {} tokens; shorten it",
                      text.size(), max_length));
    }
    return need_tokenizer().encode(text, add_special_tokens, plain_offsets, token_cap_);
  };
  std::vector<Token> tokens;
  if (const auto* chat = std::get_if<Chat>(&prompt)) {
    if (!chat_template_)
      fail("the model has no chat template; use --raw, or `prompt` in place of `messages`");
    need_tokenizer();
    PromptText text = renderer_->render(*chat, rules, notify, add_image);
    if (taken < request.images.size())
      fail("the request has {} images, but its messages have {} image parts without data; give one for each",
           request.images.size(), taken);
    tokens = tokenize_prompt(std::move(text), false);  // the template writes BOS itself
  } else if (const auto* text = std::get_if<std::string>(&prompt)) {
    tokens = tokenize_prompt({*text}, true);
  } else {
    tokens = std::get<std::vector<Token>>(prompt);
  }
  if (tokens.empty()) fail("the prompt is empty; give it at least one token");
  try {
    while (taken < request.images.size()) add_image(std::nullopt);
  } catch (const PromptTooLong&) {
    throw;
  } catch (const Error& error) {
    fail("image {}: {}", taken, OptionText::of(error));
  }
  // Token ids without images run as they are, since they may be a model's own output.
  if (std::holds_alternative<std::vector<Token>>(prompt) && request.images.empty()) collector.reset();
  PromptImages images = collector ? std::move(*collector).expand(tokens) : PromptImages{};
  check_tokens(tokens, "the prompt");
  return {std::move(tokens), std::move(images)};
}

void ModelText::check_tokens(const std::vector<Token>& tokens, const char* name) const {
  for (const Token token : tokens) {
    if (token < 0 || token >= vocabulary_)
      fail("{} has the token id {}, but the model's ids are 0 to {}", name, token, vocabulary_ - 1);
  }
}

const Tokenizer& ModelText::need_tokenizer() const {
  if (!tokenizer_)
    fail("the model has no tokenizer.json; add it to the folder, or give the prompt as token ids");
  return *tokenizer_;
}

std::vector<Token> ModelText::tokenize(const std::string& text, bool add_special_tokens) const {
  return need_tokenizer().encode(text, add_special_tokens, {}, token_cap_);
}

const GrammarCompiler& ModelText::grammars() const {
  const std::scoped_lock lock(grammars_mutex_);
  if (grammars_) return *grammars_;
  const Tokenizer& tokenizer = need_tokenizer();
  std::vector<std::string> bytes(vocabulary_);
  for (Token token = 0; token < vocabulary_; ++token) {
    if (!tokenizer.is_special(token) || std::ranges::count(markers_, token) > 0)
      bytes[token] = tokenizer.bytes_of(token);
  }
  return grammars_.emplace(bytes, eos_tokens_);
}

}  // namespace forerun
