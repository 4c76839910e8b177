#include "text/bpe/added_tokens.h"

namespace forerun::bpe {

AddedTokens::AddedTokens(const Spec& list, const Vocabulary& vocabulary, const Normalizer& normalizer) {
  std::map<Token, AddedToken> tokens;  // if a token is listed twice, the later entry wins
  Token next_id = vocabulary.count();
  for (const Spec& entry : list.items()) {
    const std::string& content = entry["content"].text();
    if (content.empty()) continue;

    // Ignore "id" and number new tokens in order, as `tokenizers` does: those ids are what the model learned.
    std::optional<Token> id = find(content);
    if (!id) id = vocabulary.find(content);
    if (!id) {
      id = next_id++;
      if (vocabulary.spelling(*id))
        entry["content"].refuse("a gap in model.vocab gives it another token's id");
    }

    const bool special = entry["special"].flag(false);
    const bool normalized = entry["normalized"].flag(!special);
    std::string storage;
    const std::string spelling(normalized ? normalizer.apply({content, true}, storage).text : content);
    ids_[content] = *id;
    spellings_[*id] = spelling;
    if (special) special_.insert(content);
    tokens[*id] = {.id = *id,
                   .spelling = spelling,
                   .is_normalized = normalized,
                   .single_word = entry["single_word"].flag(false),
                   .strip_left = entry["lstrip"].flag(false),
                   .strip_right = entry["rstrip"].flag(false)};
  }

  std::vector<AddedToken> raw, normalized, as_written;
  for (auto& [id, token] : tokens) (token.is_normalized ? normalized : raw).push_back(token);
  for (const auto& [content, id] : ids_) {
    if (tokens[id].is_normalized) as_written.emplace_back(tokens[id]).spelling = content;
  }
  before_normalization_ = TokenFinder(std::move(as_written));
  in_raw_text_ = TokenFinder(std::move(raw));
  in_normalized_text_ = TokenFinder(std::move(normalized));
}

std::optional<Token> AddedTokens::find(std::string_view content) const {
  const auto found = ids_.find(content);
  if (found == ids_.end()) return std::nullopt;
  return found->second;
}

std::optional<std::string_view> AddedTokens::spelling(Token id) const {
  const auto found = spellings_.find(id);
  if (found == spellings_.end()) return std::nullopt;
  return found->second;
}

}  // namespace forerun::bpe
