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

// A set of byte strings, as an index into Expressions.
using Expr = std::int32_t;

inline constexpr Expr kNothing = 0;   // no string
inline constexpr Expr kEmpty = 1;     // the empty string
inline constexpr Expr kAnything = 2;  // every string
inline constexpr int kUnbounded = INT_MAX;

// Regular expressions over bytes, with intersection, complement and recursive rules, matched by Brzozowski
// derivatives: the derivative of an expression by a byte is the expression for what may follow that byte.
// Equal expressions get one index, so they are the states of a DFA that is built only as far as it is used.
// That is why a bound such as {0,2000} costs nothing to compile.
class Expressions {
 public:
  Expressions();
  Expressions(const Expressions&) = delete;
  Expressions& operator=(const Expressions&) = delete;

  // `characters` is 0 for a byte that continues a character, so that lengths count characters.
  Expr bytes(int first, int last, int characters = 1);
  Expr literal(std::string_view text);
  Expr sequence(Expr head, Expr tail);
  Expr sequence(const std::vector<Expr>& parts);
  Expr any_of(const std::vector<Expr>& options);
  // This searches for dead ends and cuts them off, so it suits small expressions without rules.
  Expr all_of(const std::vector<Expr>& members);
  // This does not, so the body should always have a way around what is forbidden.
  Expr except(Expr body, Expr forbidden);
  Expr complement(Expr expr);
  Expr repeat(Expr body, int min = 0, int max = kUnbounded);
  Expr optional(Expr body) { return repeat(body, 0, 1); }
  Expr containing(Expr part) { return sequence({kAnything, part, kAnything}); }
  // Strings whose digits, read as one decimal number, are a multiple of this.
  Expr multiple_of(int divisor) { return intern({Kind::kRemainder, divisor}); }

  // A rule is not copied into the sequences that use it. A declared one may be used before it is defined, but
  // must not match the empty string or be left-recursive.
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

  // An expression that allows the same next `horizon` bytes, with the counts that so few cannot reach
  // removed. All the places in a bounded string that are far from its bounds give the same one.
  Expr within_horizon(Expr expr, int horizon, int visits = 4096);

  // All operations throw Error once they have taken so many steps from now on, or when a stop is requested.
  void set_budget(std::int64_t steps, std::stop_token stop = {});
  void spend(std::size_t steps);
  std::size_t memory_bytes() const;

 private:
  enum class Kind {
    kNothing,
    kEmpty,
    kBytes,       // first, last, characters
    kLiteral,     // text, offset
    kSequence,    // head, which is no sequence, and tail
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
  enum class Life : std::uint8_t { kUnknown, kLive, kDead };
  struct Node {
    Key key;
    std::array<std::uint64_t, 4> cuts{};  // the bytes whose derivative may differ from the byte before's
    int min_length = 0;                   // bounds, in characters
    int max_length = kUnbounded;
    int farthest_end = kUnbounded;  // no derivative's shortest match is longer
    bool is_nullable = false;
    Life life = Life::kUnknown;  // of an intersection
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
