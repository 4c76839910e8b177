#include "text/tokenizer.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/fail.h"
#include "io/files.h"
#include "io/sentence_modules.h"
#include "text/bpe/characters.h"
#include "text/bpe/pipeline.h"
#include "text/bpe/tiktoken_file.h"
#include "text/utf8.h"

namespace forerun {
namespace {

void check_size(std::size_t tokens, std::size_t most_tokens, std::size_t word_bytes) {
  // BPE merging needs 25 bytes of memory per byte of a word, and SentencePiece sees a message as one word.
  constexpr std::size_t kLongestWord = 4 << 20;
  if (tokens > most_tokens)
    throw PromptTooLong(
        fmt::format("the prompt is too long: it has over {} tokens; shorten it", most_tokens));
  if (word_bytes > kLongestWord)
    throw PromptTooLong(
        fmt::format("the prompt is too long: the tokenizer finds no break in {} bytes of it, and the most is "
                    "{}; shorten it",
                    word_bytes, kLongestWord));
}

// BPE merges can produce an added token that is also in the vocabulary. Replaces each such token, from
// `first` on, with the tokens of its characters.
void spell_out_added_tokens(const bpe::Pipeline& pipeline, std::vector<Token>& tokens, std::size_t first) {
  const std::vector<Token> merged(tokens.begin() + static_cast<std::ptrdiff_t>(first), tokens.end());
  tokens.resize(first);
  for (const Token token : merged) {
    std::string_view rest =
        pipeline.added.spelling(token) ? pipeline.words.vocabulary().spelling(token).value_or("") : "";
    if (rest.empty()) tokens.push_back(token);
    for (std::size_t size = 0; !rest.empty(); rest.remove_prefix(size)) {
      size = bpe::character_at(rest, 0).size;
      pipeline.words.encode(rest.substr(0, size), tokens);
    }
  }
}

// Thrown to stop append_tokens() from inside its callbacks.
struct HasEnough : std::exception {};

// Throws HasEnough at the first word after `enough` tokens.
void append_tokens(const bpe::Pipeline& pipeline, std::string_view text,
                   std::span<const std::size_t> plain_offsets, std::size_t most_tokens, std::size_t enough,
                   std::vector<Token>& tokens) {
  if (!is_valid_utf8(text)) fail("the text to encode is not valid UTF-8");
  std::vector<const char*> plain;
  for (const std::size_t offset : plain_offsets) plain.push_back(&text[offset]);
  const bpe::PieceSink on_word = [&](bpe::Piece word) {
    if (tokens.size() >= enough) throw HasEnough();
    check_size(tokens.size(), most_tokens, word.text.size());
    pipeline.words.encode(word.text, tokens);
  };
  const bpe::PieceSink on_normalized = [&](bpe::Piece piece) {
    pipeline.pre_tokenizer.split(piece, on_word);
  };
  const bpe::PieceSink on_plain = [&](bpe::Piece piece) {
    std::string storage;
    const std::size_t first = tokens.size();
    const auto spell_out = [&] {
      if (!pipeline.words.is_word_piece()) spell_out_added_tokens(pipeline, tokens, first);
    };
    try {
      on_normalized(pipeline.normalizer.apply(piece, storage));
    } catch (const HasEnough&) {
      spell_out();
      throw;
    }
    spell_out();
  };
  const bpe::PieceSink on_raw = [&](bpe::Piece piece) {
    // Normalizing would shift the plain offsets, so in a piece that has any, added tokens are matched first.
    const auto next = std::ranges::lower_bound(plain, piece.text.data());
    if (next != plain.end() && *next < piece.text.data() + piece.text.size())
      return pipeline.added.before_normalization().split(piece, tokens, on_plain, plain);
    std::string storage;
    pipeline.added.in_normalized_text().split(pipeline.normalizer.apply(piece, storage), tokens,
                                              on_normalized);
  };
  pipeline.added.in_raw_text().split({.text = text, .starts_input = true}, tokens, on_raw, plain);
}

}  // namespace

Tokenizer::Tokenizer(const std::filesystem::path& tokenizer_json)
    : Tokenizer(read_file(tokenizer_json), tokenizer_json.string()) {}

std::optional<std::string> Tokenizer::file_among(const ModelFiles& files) {
  for (const char* name : {"tokenizer.json", bpe::kTiktokenFile}) {
    if (files.has(name)) return name;
  }
  return std::nullopt;
}

std::optional<Tokenizer> Tokenizer::load(const ModelFiles& files) {
  const std::optional<std::string> name = file_among(files);
  if (!name) return std::nullopt;
  if (*name == bpe::kTiktokenFile)
    return Tokenizer(std::make_shared<const bpe::Pipeline>(bpe::read_tiktoken_file(files)));
  // sentence-transformers has a setting of its own for lower case.
  const bool lowers_case = files.has(kSentenceConfigFile) &&
                           files.json(kSentenceConfigFile).value("do_lower_case", Json()) == true;
  return Tokenizer(files.text(*name), files.source(*name), lowers_case);
}

Tokenizer::Tokenizer(std::string text, const std::string& source, bool lowers_case) {
  try {
    bpe::TokenizerFile file = bpe::parse_tokenizer_file(text);
    std::string().swap(text);  // freed before the tables are built, which lowers the peak
    pipeline_ = std::make_shared<const bpe::Pipeline>(std::move(file), lowers_case);
  } catch (const Error& error) {
    fail("{}: {}", source, error.what());
  }
}

std::vector<Token> Tokenizer::encode(std::string_view text, bool add_special_tokens,
                                     std::span<const std::size_t> plain_offsets,
                                     std::size_t most_tokens) const {
  const TemplateTokens& around = pipeline_->template_tokens;
  std::vector<Token> tokens;
  if (add_special_tokens) tokens = around.before;
  append_tokens(*pipeline_, text, plain_offsets, most_tokens, SIZE_MAX, tokens);
  if (add_special_tokens) tokens.insert(tokens.end(), around.after.begin(), around.after.end());
  check_size(tokens.size(), most_tokens, 0);
  return tokens;
}

std::vector<Token> Tokenizer::encode_start(std::string_view text, std::size_t count,
                                           std::span<const std::size_t> plain_offsets) const {
  std::vector<Token> tokens;
  try {
    append_tokens(*pipeline_, text, plain_offsets, SIZE_MAX, count, tokens);
  } catch (const HasEnough&) {  // NOLINT(bugprone-empty-catch)
  }
  if (tokens.size() > count) tokens.resize(count);
  return tokens;
}

const TemplateTokens& Tokenizer::template_tokens() const { return pipeline_->template_tokens; }

std::vector<std::string> Tokenizer::added_tokens() const {
  std::vector<std::string> contents;
  for (const auto& [content, id] : pipeline_->added.by_content()) contents.push_back(content);
  return contents;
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
