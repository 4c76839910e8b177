#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <span>
#include <unordered_map>
#include <vector>

#include "text/automaton/expressions.h"
#include "text/automaton/vocabulary.h"
#include "text/constraint.h"

namespace forerun::automaton {

// Steps an expression's DFA by whole tokens, and lazily caches its transitions and token masks. All requests
// with the same grammar share one. A call that takes too much work throws Error.
class TokenAutomaton {
 public:
  TokenAutomaton(std::unique_ptr<Expressions> expressions, std::shared_ptr<const Vocabulary> vocabulary);

  // Returns kNothing if the token is not allowed, and kEnded after an EOS token.
  Expr next(Expr state, Token token);
  void fill_mask(Expr state, std::span<std::uint32_t> mask);  // sets the bit of each allowed token
  bool is_closed(Expr state);
  std::size_t memory_bytes() const { return memory_bytes_; }

  static constexpr Expr kEnded = -1;

 private:
  int row_of(Expr state);
  int follow(int row, int byte);
  int allowed_length(int row, const Vocabulary::Shape& shape);
  void walk(int row, const Vocabulary::Slice& slice, std::uint32_t* mask);
  const std::vector<std::uint32_t>& short_mask(Expr state);  // for the tokens of up to kShortBytes

  std::mutex mutex_;
  std::unique_ptr<Expressions> expressions_;
  std::shared_ptr<const Vocabulary> vocabulary_;
  // The DFA's transitions: table_[row * 256 + byte] is the next row, or -1 if unknown. Row 0 is kNothing.
  std::vector<std::int32_t> table_;
  std::vector<Expr> states_;
  std::unordered_map<Expr, int> rows_;
  std::unordered_map<Expr, std::vector<std::uint32_t>> short_masks_;
  std::atomic<std::size_t> memory_bytes_;
};

std::unique_ptr<Constraint> start_constraint(std::shared_ptr<TokenAutomaton> automaton, Expr start);

}  // namespace forerun::automaton
