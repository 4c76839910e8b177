#pragma once

#include <array>
#include <climits>
#include <cstdint>
#include <deque>
#include <stop_token>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

namespace forerun::automaton {

// A regular expression over bytes, as an index into Expressions. It also serves as a DFA state.
using Expr = std::int32_t;

inline constexpr Expr kNothing = 0;   // matches no string
inline constexpr Expr kEmpty = 1;     // matches only the empty string
inline constexpr Expr kAnything = 2;  // matches every string
inline constexpr int kUnbounded = INT_MAX;

// Regular expressions over bytes, with intersection, complement and recursive rules, matched by Brzozowski
// derivatives: the derivative of an expression by a byte is the expression for what may follow that byte.
// Equal expressions are interned to one index, so they are the states of a DFA that is built lazily.
// That is why a bound such as {0,2000} costs nothing to compile.
class Expressions {
 public:
  Expressions();
  Expressions(const Expressions&) = delete;
  Expressions& operator=(const Expressions&) = delete;

  // One byte in [first, last]. Pass characters = 0 for a continuation byte, so that lengths count characters.
  Expr bytes(int first, int last, int characters = 1);
  Expr literal(std::string_view text);
  Expr sequence(Expr head, Expr tail);
  Expr sequence(const std::vector<Expr>& parts);
  Expr any_of(const std::vector<Expr>& options);
  // Intersection. It searches for dead states and prunes them, so it suits small expressions without rules.
  Expr all_of(const std::vector<Expr>& members);
  // Difference. It prunes no dead states, so `body` should always be able to avoid `forbidden`.
  Expr except(Expr body, Expr forbidden);
  Expr complement(Expr expr);
  Expr repeat(Expr body, int min = 0, int max = kUnbounded);
  Expr optional(Expr body) { return repeat(body, 0, 1); }
  Expr containing(Expr part) { return sequence({kAnything, part, kAnything}); }
  // Matches strings whose digits, read as one decimal number, are a multiple of `divisor`.
  Expr multiple_of(int divisor) { return intern({Kind::kRemainder, divisor}); }

  // A rule is shared, not copied into the sequences that use it. A declared rule may be used before it is
  // defined, but must not match the empty string or be left-recursive.
  Expr rule(Expr body);
  Expr declare_rule();
  void define_rule(Expr rule, Expr body) { rules_[nodes_[rule].key.b] = body; }

  Expr derive(Expr expr, int byte);
  Expr derive(Expr expr, std::string_view text);
  bool is_nullable(Expr expr) const { return nodes_[expr].is_nullable; }
  bool matches(Expr expr, std::string_view text) { return is_nullable(derive(expr, text)); }
  // The bytes from range_begin() up to range_end() have the same derivative as `byte`.
  int range_begin(Expr expr, int byte) const;
  int range_end(Expr expr, int byte) const;

  // Returns an expression that allows the same next `horizon` bytes, without repeat bounds that lie further
  // ahead. So all the positions in a bounded string that are far from its bounds share one cached mask.
  Expr within_horizon(Expr expr, int horizon, int visits = 4096);

  // From now on, operations throw Error once they have taken `steps` steps in all, or a stop is requested.
  void set_budget(std::int64_t steps, std::stop_token stop = {});
  void spend(std::size_t steps);
  std::size_t memory_bytes() const;

 private:
  enum class Kind {
    kNothing,
    kEmpty,
    kBytes,       // the Key's a, b and c are: first, last, characters
    kLiteral,     // text, offset
    kSequence,    // head (never itself a sequence), tail
    kAnyOf,       // list
    kAllOf,       // list
    kComplement,  // body
    kExcept,      // body, what it must not match
    kRepeat,      // body, min, max
    kRemainder,   // divisor, remainder
    kRule,        // body
    kDeclared,    // 0, index in rules_
  };
  struct Key {
    Kind kind;
    int a = 0, b = 0, c = 0;
    bool operator==(const Key&) const = default;
  };
  struct KeyHash {
    std::size_t operator()(const Key& key) const;
  };
  enum class Liveness : std::uint8_t { kUnknown, kLive, kDead };
  struct Node {
    Key key;
    std::array<std::uint64_t, 4> cuts{};  // bit b is set if bytes b and b - 1 may have different derivatives
    int min_length = 0;                   // bounds on a match's length, in characters
    int max_length = kUnbounded;
    int farthest_end = kUnbounded;  // upper bound on the shortest match of any derivative
    bool is_nullable = false;
    Liveness liveness = Liveness::kUnknown;  // for an intersection: whether any string matches it
  };
  class Nesting;

  Expr intern(const Key& key);
  Node describe(const Key& key) const;
  Expr intern_list(Kind kind, std::vector<Expr> members);
  std::vector<Expr> flatten(Kind kind, const std::vector<Expr>& members);
  std::pair<Expr, Expr> head_and_tail(Expr expr) const;
  void join_heads(std::vector<Expr>& options);
  void join_repeats(std::vector<Expr>& options);
  Expr intersect(const std::vector<Expr>& members);
  bool is_length_and_pattern(Expr intersection) const;
  bool is_live(Expr start);
  std::vector<Expr> derive_members(Expr expr, int byte);
  Expr derive_sequence(Expr expr, int byte);
  Expr derive_compound(Expr expr, int byte);

  std::vector<Node> nodes_;
  std::deque<std::vector<Expr>> lists_;
  std::vector<const std::string*> texts_;
  std::vector<Expr> rules_;
  std::unordered_map<Key, Expr, KeyHash> known_nodes_;
  std::unordered_map<std::string, int> known_lists_;
  std::unordered_map<std::string, int> known_texts_;
  std::unordered_map<std::int64_t, Expr> derivatives_;
  std::size_t list_bytes_ = 0;
  std::int64_t steps_left_ = INT64_MAX;
  std::stop_token stop_;
  int depth_ = 0;
};

}  // namespace forerun::automaton
