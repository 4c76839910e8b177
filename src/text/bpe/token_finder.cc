#include "text/bpe/token_finder.h"

#include <algorithm>
#include <tuple>

#include "text/bpe/characters.h"

namespace forerun::bpe {
namespace {

bool touches_word(std::string_view text, size_t begin, size_t end) {
  return (begin > 0 && is_word(character_before(text, begin).code)) ||
         (end < text.size() && is_word(character_at(text, end).code));
}

}  // namespace

TokenFinder::TokenFinder(std::vector<AddedToken> tokens) : tokens_(std::move(tokens)) {
  std::erase_if(tokens_, [](const AddedToken& token) { return token.spelling.empty(); });
  std::ranges::sort(tokens_, {}, [](const AddedToken& token) { return std::tie(token.spelling, token.id); });
  for (const AddedToken& token : tokens_) first_bytes_.set(static_cast<unsigned char>(token.spelling[0]));
}

const AddedToken* TokenFinder::longest_prefix(std::string_view text) const {
  if (!first_bytes_[static_cast<unsigned char>(text[0])]) return nullptr;
  const AddedToken* longest = nullptr;
  // The candidates share the text's first `depth` bytes. One that ends there sorts first.
  std::span<const AddedToken> candidates = tokens_;
  for (size_t depth = 0; depth < text.size() && !candidates.empty(); ++depth) {
    const auto byte = [depth](const AddedToken& token) -> int {
      return depth < token.spelling.size() ? static_cast<unsigned char>(token.spelling[depth]) : -1;
    };
    const int wanted = static_cast<unsigned char>(text[depth]);
    candidates = {std::ranges::lower_bound(candidates, wanted, {}, byte),
                  std::ranges::upper_bound(candidates, wanted, {}, byte)};
    if (!candidates.empty() && candidates[0].spelling.size() == depth + 1) longest = candidates.data();
  }
  return longest;
}

void TokenFinder::split(Piece piece, std::vector<Token>& tokens, const PieceSink& on_text,
                        std::span<const char* const> plain) const {
  const std::string_view text = piece.text;
  size_t done = 0;
  size_t space_end = 0;  // remembered so that a run of white space is measured once
  for (size_t offset = 0; offset < text.size();) {
    const AddedToken* token = longest_prefix(text.substr(offset));
    if (!token || std::ranges::binary_search(plain, &text[offset])) {
      ++offset;
      continue;
    }
    size_t begin = offset;
    size_t end = offset + token->spelling.size();
    // As in `tokenizers`, the search resumes here even if the token is rejected or strips white space.
    offset = end;
    if (token->single_word && touches_word(text, begin, end)) continue;
    if (token->strip_left)
      begin = begin > done ? begin - trailing_space(text.substr(done, begin - done)) : done;
    if (token->strip_right) {
      if (end > space_end) space_end = end + leading_space(text.substr(end));
      end = space_end;
    }
    if (begin > done) on_text(piece.narrowed_to(text.substr(done, begin - done)));
    if (begin < end) tokens.push_back(token->id);
    done = end;
  }
  if (done < text.size()) on_text(piece.narrowed_to(text.substr(done)));
}

}  // namespace forerun::bpe
