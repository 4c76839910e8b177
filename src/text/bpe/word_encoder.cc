#include "text/bpe/word_encoder.h"

#include "base/fail.h"
#include "text/bpe/characters.h"

namespace forerun::bpe {
namespace {

// Old files have no "type". Only WordPiece has max_input_chars_per_word.
bool names_word_piece(const Spec& model) {
  return model["type"] ? model["type"].text() == "WordPiece"
                       : static_cast<bool>(model["max_input_chars_per_word"]);
}

void check_bpe(const Spec& model) {
  if (model["type"] && model["type"].text() != "BPE")
    model["type"].refuse("only BPE and WordPiece are supported");
  if (!model["merges"] || !model["merges"].items().empty()) {
    model["merges"].refuse("only BPE, which has a list of merges, and WordPiece are supported");
  }
  if (model["dropout"] && model["dropout"].number() != 0) model["dropout"].refuse("dropout is not supported");
  for (const char* affix : {"continuing_subword_prefix", "end_of_word_suffix"}) {
    if (model[affix] && !model[affix].text().empty()) model[affix].refuse("word affixes are not supported");
  }
}

Vocabulary take_vocabulary(TokenizerFile& file) {
  const Spec model = file.root()["model"];
  if (!names_word_piece(model)) check_bpe(model);
  if (file.ids.empty()) model["vocab"].refuse("it must map at least one token to an id");
  return {std::move(file.spellings), std::move(file.ids)};
}

}  // namespace

WordEncoder::WordEncoder(TokenizerFile& file)
    : vocabulary_(take_vocabulary(file)), merges_(file.merges, vocabulary_) {
  const Spec model = file.root()["model"];
  if (names_word_piece(model)) word_piece_.emplace(model, vocabulary_);
  if (model["unk_token"]) unknown_ = model["unk_token"].text();
  fuse_unknown_ = model["fuse_unk"].flag(false);
  ignore_merges_ = model["ignore_merges"].flag(false);
  merge_by_id_ = model["merge_by_id"].flag(false);
  if (model["byte_fallback"].flag(false)) {
    for (int byte = 0; byte < 256; ++byte)
      byte_tokens_[byte] = vocabulary_.find(fmt::format("<0x{:02X}>", byte));
  }
}

void WordEncoder::encode(std::string_view word, std::vector<Token>& tokens) const {
  if (word_piece_) return word_piece_->encode(vocabulary_, word, tokens);
  if (ignore_merges_) {
    if (const auto whole = vocabulary_.find(word)) return tokens.push_back(*whole);
  }
  const size_t begin = tokens.size();
  bool is_unknown_pending = false;
  while (!word.empty()) {
    const std::string_view character = word.substr(0, character_at(word, 0).size);
    word.remove_prefix(character.size());
    if (const auto known = vocabulary_.find(character)) {
      if (is_unknown_pending) tokens.push_back(unknown_token());
      is_unknown_pending = false;
      tokens.push_back(*known);
    } else if (!append_bytes(character, tokens) && unknown_) {
      // A pending unk_token is emitted after any byte-fallback tokens that follow it, as in `tokenizers`.
      if (is_unknown_pending && !fuse_unknown_) tokens.push_back(unknown_token());
      is_unknown_pending = true;
    }
  }
  if (is_unknown_pending) tokens.push_back(unknown_token());
  if (merge_by_id_) return merge_by_id(vocabulary_, tokens, begin);
  merges_.apply(tokens, begin);
}

bool WordEncoder::append_bytes(std::string_view character, std::vector<Token>& tokens) const {
  const size_t size = tokens.size();
  for (const char byte : character) {
    const std::optional<Token> token = byte_tokens_[static_cast<unsigned char>(byte)];
    if (!token) {
      tokens.resize(size);
      return false;
    }
    tokens.push_back(*token);
  }
  return true;
}

// Looked up on use, because a vocabulary that covers every byte may name an unknown token that it lacks.
Token WordEncoder::unknown_token() const {
  const std::string name = unknown_.value_or("");
  const std::optional<Token> token = vocabulary_.find(name);
  if (!token) fail("the text needs the tokenizer's unk_token \"{}\", which its model.vocab lacks", name);
  return *token;
}

}  // namespace forerun::bpe
