#include "text/tokenizer.h"

#include "base/fail.h"
#include "io/files.h"
#include "text/bpe/pipeline.h"
#include "text/utf8.h"

namespace forerun {

Tokenizer::Tokenizer(const std::filesystem::path& tokenizer_json)
    : Tokenizer(read_file(tokenizer_json), tokenizer_json.string()) {}

std::optional<Tokenizer> Tokenizer::load(const ModelFiles& files) {
  if (!files.has("tokenizer.json")) return std::nullopt;
  return Tokenizer(files.text("tokenizer.json"), files.source("tokenizer.json"));
}

Tokenizer::Tokenizer(std::string text, const std::string& source) {
  try {
    bpe::TokenizerFile file = bpe::parse_tokenizer_file(text);
    std::string().swap(text);  // freed before the tables are built, which lowers the peak
    pipeline_ = std::make_shared<const bpe::Pipeline>(std::move(file));
  } catch (const Error& error) {
    fail("{}: {}", source, error.what());
  }
}

std::vector<Token> Tokenizer::encode(std::string_view text, bool add_special_tokens) const {
  if (!is_valid_utf8(text)) fail("the text to encode is not valid UTF-8");
  const bpe::Pipeline& pipeline = *pipeline_;
  std::vector<Token> tokens;

  const bpe::PieceSink on_word = [&](bpe::Piece word) { pipeline.words.encode(word.text, tokens); };
  const bpe::PieceSink on_normalized = [&](bpe::Piece piece) {
    pipeline.pre_tokenizer.split(piece, on_word);
  };
  const bpe::PieceSink on_raw = [&](bpe::Piece piece) {
    std::string storage;
    pipeline.added.in_normalized_text().split(pipeline.normalizer.apply(piece, storage), tokens,
                                              on_normalized);
  };

  const auto& [before, after] = pipeline.post_processor;
  if (add_special_tokens) tokens = before;
  pipeline.added.in_raw_text().split({.text = text, .starts_input = true}, tokens, on_raw);
  if (add_special_tokens) tokens.insert(tokens.end(), after.begin(), after.end());
  return tokens;
}

std::optional<Token> Tokenizer::find(std::string_view token) const {
  if (const std::optional<Token> added = pipeline_->added.find(token)) return added;
  return pipeline_->words.vocabulary().find(token);
}

std::optional<std::string_view> Tokenizer::spelling(Token token) const {
  if (const auto added = pipeline_->added.spelling(token)) return added;
  return pipeline_->words.vocabulary().spelling(token);
}

bool Tokenizer::is_special(Token token) const {
  const std::optional<std::string_view> spelled = spelling(token);
  return spelled && pipeline_->added.is_special(*spelled);
}

std::string Tokenizer::bytes_of(Token token) const {
  const std::optional<std::string_view> spelled = spelling(token);
  return spelled ? pipeline_->decoder.bytes_of(*spelled) : "";
}

std::optional<Tokenizer::Difference> Tokenizer::first_difference(const Tokenizer& other) const {
  for (Token id = 0; id < size(); ++id) {
    const auto own = pipeline_->words.vocabulary().spelling(id);
    const auto theirs = other.pipeline_->words.vocabulary().spelling(id);
    if (own && theirs && own != theirs) return Difference{id, std::string(*own), std::string(*theirs)};
  }
  return std::nullopt;
}

int Tokenizer::size() const { return pipeline_->size(); }

}  // namespace forerun
