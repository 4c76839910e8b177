#include "text/bpe/merges.h"

#include <functional>
#include <limits>
#include <queue>
#include <string>

#include "base/fail.h"

namespace forerun::bpe {
namespace {

constexpr Token kAbsorbed = -1;

std::uint64_t pack(int high, int low) {
  return static_cast<std::uint64_t>(high) << 32 | static_cast<std::uint32_t>(low);
}

// `rank_of(left, right)` is a pair's rank, or HashIndex::kAbsent. `joined_at(rank)` is the token that it
// becomes.
void merge(std::vector<Token>& tokens, size_t begin, const auto& rank_of, const auto& joined_at) {
  const size_t length = tokens.size() - begin;
  if (length < 2) return;
  if (length > std::numeric_limits<int>::max()) fail("a word of {} characters is too long to encode", length);
  const int size = static_cast<int>(length);
  Token* const word = tokens.data() + begin;

  // The tokens not yet absorbed form a linked list, which ends at -1 and at `size`.
  struct Links {
    int previous, next;
  };
  std::vector<Links> links(size);
  for (int i = 0; i < size; ++i) links[i] = {i - 1, i + 1};

  std::vector<std::uint64_t> storage;
  storage.reserve(size);
  std::priority_queue candidates(std::greater<>{}, std::move(storage));  // min-heap of pack(rank, left index)
  const auto rank_at = [&](int left) {
    const bool is_pair = left >= 0 && word[left] != kAbsorbed && links[left].next < size;
    return is_pair ? rank_of(word[left], word[links[left].next]) : HashIndex::kAbsent;
  };
  const auto propose = [&](int left) {
    if (const int rank = rank_at(left); rank != HashIndex::kAbsent) candidates.push(pack(rank, left));
  };

  for (int i = 0; i < size; ++i) propose(i);
  while (!candidates.empty()) {
    const Token joined = joined_at(static_cast<int>(candidates.top() >> 32));
    const int left = static_cast<int>(candidates.top() & 0xFFFFFFFF);
    candidates.pop();
    // An earlier merge may have changed either side since this one was proposed.
    const int rank = rank_at(left);
    if (rank == HashIndex::kAbsent || joined_at(rank) != joined) continue;

    const int right = links[left].next;
    word[left] = joined;
    word[right] = kAbsorbed;
    links[left].next = links[right].next;
    if (links[left].next < size) links[links[left].next].previous = left;
    propose(links[left].previous);
    propose(left);
  }

  for (int i = 0; i < size; i = links[i].next) tokens[begin++] = word[i];
  tokens.resize(begin);
}

}  // namespace

Merges::Merges(const StringList& halves, const Vocabulary& vocabulary) : ranks_(halves.size() / 2) {
  rules_.reserve(halves.size() / 2);
  std::string joined;
  for (size_t rank = 0; rank < halves.size() / 2; ++rank) {
    const auto id = [&](std::string_view spelling) {
      const std::optional<Token> found = vocabulary.find(spelling);
      if (!found) fail("model.merges[{}] needs \"{}\", which model.vocab lacks", rank, spelling);
      return *found;
    };
    joined.assign(halves[2 * rank]).append(halves[2 * rank + 1]);
    const Rule rule{id(halves[2 * rank]), id(halves[2 * rank + 1]), id(joined)};
    rules_.push_back(rule);
    // A pair listed twice has its later rank, as in `tokenizers`.
    const auto same = [&](int i) { return rules_[i].left == rule.left && rules_[i].right == rule.right; };
    ranks_.set(pack(rule.left, rule.right), same, static_cast<int>(rank));
  }
}

int Merges::rank_of(Token left, Token right) const {
  return ranks_.find(pack(left, right),
                     [&](int i) { return rules_[i].left == left && rules_[i].right == right; });
}

void Merges::apply(std::vector<Token>& tokens, size_t begin) const {
  const auto rank_of_pair = [&](Token left, Token right) { return rank_of(left, right); };
  merge(tokens, begin, rank_of_pair, [&](int rank) { return rules_[rank].joined; });
}

void merge_by_id(const Vocabulary& vocabulary, std::vector<Token>& tokens, size_t begin) {
  std::string joined;
  const auto rank_of = [&](Token left, Token right) {
    joined.assign(vocabulary.spelling(left).value_or("")).append(vocabulary.spelling(right).value_or(""));
    return vocabulary.find(joined).value_or(HashIndex::kAbsent);
  };
  merge(tokens, begin, rank_of, std::identity{});
}

}  // namespace forerun::bpe
