#include "text/automaton/token_automaton.h"

#include <algorithm>
#include <unordered_set>
#include <utility>

namespace forerun::automaton {
namespace {

constexpr std::int64_t kStepsPerCall = 4 << 20;  // about 0.1 s
constexpr std::size_t kStepsPerRow = 64;         // so one call adds at most 64 MiB of rows
constexpr std::size_t kMaxRows = 16 << 10;
constexpr std::size_t kMaxMaskBytes = 16 << 20;
// Beyond this length, proving that a whole slice is allowed costs more than walking its few tokens.
constexpr int kMaxProvedLength = 16;
constexpr std::size_t kMaxProofStates = 256;

class AutomatonConstraint final : public Constraint {
 public:
  AutomatonConstraint(std::shared_ptr<TokenAutomaton> automaton, Expr start)
      : automaton_(std::move(automaton)), states_{start} {}

  bool accept(Token token) override {
    const Expr next = has_ended() ? kNothing : automaton_->next(states_.back(), token);
    if (next != kNothing) states_.push_back(next);
    return next != kNothing;
  }

  void rollback() override { states_.pop_back(); }

  void fill_mask(std::span<std::uint32_t> mask) override {
    if (!has_ended()) automaton_->fill_mask(states_.back(), mask);
  }

  bool is_closed() override { return has_ended() || automaton_->is_closed(states_.back()); }

 private:
  bool has_ended() const { return states_.back() == TokenAutomaton::kEnded; }

  std::shared_ptr<TokenAutomaton> automaton_;
  std::vector<Expr> states_;
};

}  // namespace

TokenAutomaton::TokenAutomaton(std::unique_ptr<Expressions> expressions,
                               std::shared_ptr<const Vocabulary> vocabulary)
    : expressions_(std::move(expressions)),
      vocabulary_(std::move(vocabulary)),
      memory_bytes_(expressions_->memory_bytes()) {}

Expr TokenAutomaton::next(Expr state, Token token) {
  const std::scoped_lock lock(mutex_);
  if (std::ranges::count(vocabulary_->end_tokens, token) > 0)
    return expressions_->is_nullable(state) ? kEnded : kNothing;
  if (token < 0 || token >= std::ssize(vocabulary_->bytes) || vocabulary_->bytes[token].empty())
    return kNothing;
  expressions_->set_budget(kStepsPerCall);
  return expressions_->derive(state, vocabulary_->bytes[token]);
}

bool TokenAutomaton::is_closed(Expr state) {
  const std::scoped_lock lock(mutex_);
  expressions_->set_budget(kStepsPerCall);
  for (int byte = 0; byte < 256; byte = expressions_->range_end(state, byte)) {
    if (expressions_->derive(state, byte) != kNothing) return false;
  }
  return expressions_->is_nullable(state);
}

void TokenAutomaton::fill_mask(Expr state, std::span<std::uint32_t> mask) {
  const std::scoped_lock lock(mutex_);
  expressions_->set_budget(kStepsPerCall);
  if (states_.empty() || states_.size() > kMaxRows) {
    table_.clear();
    states_.clear();
    rows_.clear();
    row_of(kNothing);
  }
  const std::size_t mask_bytes = vocabulary_->mask_words * sizeof(std::uint32_t);
  if (short_masks_.size() * mask_bytes > kMaxMaskBytes) short_masks_.clear();
  memory_bytes_ =
      expressions_->memory_bytes() + table_.size() * sizeof(table_[0]) + short_masks_.size() * mask_bytes;

  std::fill(std::ranges::copy(short_mask(state), mask.begin()).out, mask.end(), 0);
  for (const Vocabulary::Shape& shape : vocabulary_->shapes) {
    for (const Vocabulary::Slice& slice : shape.slices) {
      if (slice.longest > Vocabulary::kShortBytes)
        walk(row_of(expressions_->within_horizon(state, slice.longest)), slice, mask.data());
    }
  }
  if (!expressions_->is_nullable(state)) return;
  for (const Token end : vocabulary_->end_tokens) mask[end / 32] |= 1U << end % 32;
}

const std::vector<std::uint32_t>& TokenAutomaton::short_mask(Expr state) {
  state = expressions_->within_horizon(state, Vocabulary::kShortBytes);
  if (const auto found = short_masks_.find(state); found != short_masks_.end()) return found->second;
  std::vector<std::uint32_t> mask(vocabulary_->mask_words);
  const int row = row_of(state);
  for (const Vocabulary::Shape& shape : vocabulary_->shapes) {
    const int allowed = allowed_length(row, shape);
    for (const Vocabulary::Slice& slice : shape.slices) {
      if (slice.longest > Vocabulary::kShortBytes) continue;
      if (slice.longest > allowed) {
        walk(row, slice, mask.data());
      } else {
        std::transform(mask.data(), mask.data() + mask.size(), slice.mask.data(), mask.data(), std::bit_or());
      }
    }
  }
  return short_masks_[state] = std::move(mask);
}

int TokenAutomaton::row_of(Expr state) {
  if (const auto found = rows_.find(state); found != rows_.end()) return found->second;
  expressions_->spend(kStepsPerRow);
  table_.resize((states_.size() + 1) * 256, -1);
  states_.push_back(state);
  return rows_[state] = static_cast<int>(states_.size() - 1);
}

int TokenAutomaton::follow(int row, int byte) {
  if (table_[row * 256 + byte] >= 0) return table_[row * 256 + byte];
  const Expr state = states_[row];
  const int next = row_of(expressions_->derive(state, byte));
  std::int32_t* entries = &table_[row * 256];
  std::fill(entries + expressions_->range_begin(state, byte), entries + expressions_->range_end(state, byte),
            next);
  return next;
}

// Returns a length in bytes up to which the state allows every text of the shape. It searches the product of
// the two DFAs breadth-first, until the grammar rejects a byte that the shape accepts.
int TokenAutomaton::allowed_length(int row, const Vocabulary::Shape& shape) {
  std::vector<std::pair<int, int>> level{{row, 1}};
  std::unordered_set<int> seen{row << 8 | 1};
  for (int length = 0; !level.empty(); ++length) {
    if (length == kMaxProvedLength || seen.size() > kMaxProofStates) return length;
    for (const auto& [own, theirs] : std::exchange(level, {})) {
      const std::uint8_t* shape_row = shape.next[theirs].data();
      for (int byte = 0, last = 0; byte < 256; ++byte) {
        if (shape_row[byte] == 0) continue;
        const int next = follow(own, byte);
        if (next == 0) return length;
        const int both = next << 8 | shape_row[byte];
        if (both != last && seen.insert(both).second) level.emplace_back(next, shape_row[byte]);
        last = both;
      }
    }
  }
  return kUnbounded;
}

void TokenAutomaton::walk(int row, const Vocabulary::Slice& slice, std::uint32_t* mask) {
  std::vector<int> rows(slice.longest + 1, row);
  int* path = rows.data();
  const std::int32_t* table = table_.data();
  const Vocabulary::TrieNode* trie = slice.trie.data();
  for (int at = 0, end = static_cast<int>(slice.trie.size()); at < end;) {
    const Vocabulary::TrieNode& node = trie[at];
    int next = table[path[node.depth] * 256 + node.byte];
    if (next < 0) {
      next = follow(path[node.depth], node.byte);
      table = table_.data();
    }
    if (next == 0) {
      at = node.subtree_end;
      continue;
    }
    path[node.depth + 1] = next;
    if (node.token >= 0) mask[node.token / 32] |= 1U << node.token % 32;
    ++at;
  }
}

std::unique_ptr<Constraint> start_constraint(std::shared_ptr<TokenAutomaton> automaton, Expr start) {
  return std::make_unique<AutomatonConstraint>(std::move(automaton), start);
}

}  // namespace forerun::automaton
