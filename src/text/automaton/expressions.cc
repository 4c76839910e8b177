#include "text/automaton/expressions.h"

#include <algorithm>
#include <bit>
#include <queue>
#include <tuple>
#include <utility>

#include "base/fail.h"

namespace forerun::automaton {
namespace {

constexpr std::size_t kMaxMemoryBytes = 256 << 20;
constexpr std::size_t kMaxDerivatives = 1 << 19;
constexpr int kMaxDepth = 400;      // recursion that fits the smallest thread stack
constexpr int kMaxSearched = 1000;  // states searched before an intersection is assumed to be non-empty
constexpr std::size_t kFewOptions = 16;
constexpr int kAmpleRoom = 16;  // spare characters with which a pattern is assumed to be completable

int saturate(std::int64_t length) { return static_cast<int>(std::min<std::int64_t>(length, kUnbounded)); }

[[noreturn]] void fail_as_too_complex() { fail("it is too large or too ambiguous; simplify it"); }

}  // namespace

class Expressions::Nesting {
 public:
  explicit Nesting(int& depth) : depth_(depth) {
    if (depth_ == kMaxDepth) fail_as_too_complex();
    ++depth_;
  }
  ~Nesting() { --depth_; }

 private:
  int& depth_;
};

std::size_t Expressions::KeyHash::operator()(const Key& key) const {
  constexpr std::size_t kOdd = 0x9e3779b97f4a7c15;
  return ((static_cast<std::size_t>(key.kind) * kOdd + key.a) * kOdd + key.b) * kOdd + key.c;
}

Expressions::Expressions() {
  intern({Kind::kNothing});
  intern({Kind::kEmpty});
  intern({Kind::kComplement, kNothing});
}

void Expressions::set_budget(std::int64_t steps, std::stop_token stop) {
  steps_left_ = steps;
  stop_ = std::move(stop);
}

void Expressions::spend(std::size_t steps) {
  if (stop_.stop_requested()) fail("the request was cancelled");
  steps_left_ -= static_cast<std::int64_t>(steps);
  if (steps_left_ < 0) fail_as_too_complex();
}

std::size_t Expressions::memory_bytes() const {
  constexpr std::size_t kEntryBytes = 48;  // the cost of a hash table entry
  return nodes_.size() * (sizeof(Node) + kEntryBytes) + derivatives_.size() * kEntryBytes + list_bytes_;
}

Expr Expressions::intern(const Key& key) {
  spend(1);
  if (const auto found = known_nodes_.find(key); found != known_nodes_.end()) return found->second;
  if (memory_bytes() > kMaxMemoryBytes) fail_as_too_complex();
  nodes_.push_back(describe(key));
  return known_nodes_[key] = static_cast<Expr>(nodes_.size() - 1);
}

Expressions::Node Expressions::describe(const Key& key) const {
  Node node{key};
  const auto cut_around = [&](int first, int last) {
    for (const int byte : {first, (last + 1) % 256}) node.cuts[byte / 64] |= 1ULL << byte % 64;
  };
  const auto may_start_with = [&](Expr part) -> const Node& {
    for (int word = 0; word < 4; ++word) node.cuts[word] |= nodes_[part].cuts[word];
    return nodes_[part];
  };
  switch (key.kind) {
    case Kind::kNothing:
    case Kind::kEmpty:
      node.is_nullable = key.kind == Kind::kEmpty;
      node.max_length = node.farthest_end = 0;
      break;
    case Kind::kBytes:
      cut_around(key.a, key.b);
      node.min_length = node.max_length = node.farthest_end = key.c;
      break;
    case Kind::kLiteral: {
      const auto byte = static_cast<unsigned char>((*texts_[key.a])[key.b]);
      cut_around(byte, byte);
      break;
    }
    case Kind::kSequence: {
      const Node& head = may_start_with(key.a);
      const Node& tail = head.is_nullable ? may_start_with(key.b) : nodes_[key.b];
      node.is_nullable = head.is_nullable && tail.is_nullable;
      node.min_length = saturate(std::int64_t{head.min_length} + tail.min_length);
      node.max_length = saturate(std::int64_t{head.max_length} + tail.max_length);
      node.farthest_end =
          std::max(saturate(std::int64_t{head.farthest_end} + tail.min_length), tail.farthest_end);
      break;
    }
    case Kind::kAnyOf:
      node.min_length = kUnbounded;
      node.max_length = node.farthest_end = 0;
      for (const Expr member : lists_[key.a]) {
        const Node& option = may_start_with(member);
        node.is_nullable |= option.is_nullable;
        node.min_length = std::min(node.min_length, option.min_length);
        node.max_length = std::max(node.max_length, option.max_length);
        node.farthest_end = std::max(node.farthest_end, option.farthest_end);
      }
      break;
    case Kind::kAllOf:
      node.is_nullable = true;
      for (const Expr member : lists_[key.a]) {
        const Node& operand = may_start_with(member);
        node.is_nullable &= operand.is_nullable;
        node.min_length = std::max(node.min_length, operand.min_length);
        node.max_length = std::min(node.max_length, operand.max_length);
      }
      break;
    case Kind::kComplement:
      node.is_nullable = !may_start_with(key.a).is_nullable;
      if (key.a == kNothing) node.farthest_end = 0;
      break;
    case Kind::kExcept:
      node.is_nullable = !may_start_with(key.b).is_nullable;
      node.is_nullable &= may_start_with(key.a).is_nullable;
      break;
    case Kind::kRepeat: {
      const Node& body = may_start_with(key.a);
      node.is_nullable = key.b == 0;
      node.min_length = saturate(std::int64_t{body.min_length} * key.b);
      node.max_length = saturate(std::int64_t{body.max_length} * key.c);
      node.farthest_end = saturate(std::int64_t{body.farthest_end} + node.min_length);
      break;
    }
    case Kind::kRemainder:
      for (int digit = '0'; digit <= '9'; ++digit) cut_around(digit, digit);
      node.is_nullable = key.b == 0;
      break;
    case Kind::kRule:
      node.is_nullable = may_start_with(key.a).is_nullable;
      break;
    case Kind::kDeclared:
      node.cuts.fill(~0ULL);
      break;
  }
  node.cuts[0] |= 1;
  return node;
}

int Expressions::range_begin(Expr expr, int byte) const {
  for (;; byte = byte / 64 * 64 - 1) {
    const std::uint64_t below = nodes_[expr].cuts[byte / 64] << (63 - byte % 64);
    if (below != 0) return byte - std::countl_zero(below);
  }
}

int Expressions::range_end(Expr expr, int byte) const {
  for (++byte; byte < 256; byte = byte / 64 * 64 + 64) {
    const std::uint64_t above = nodes_[expr].cuts[byte / 64] >> byte % 64;
    if (above != 0) return byte + std::countr_zero(above);
  }
  return 256;
}

Expr Expressions::bytes(int first, int last, int characters) {
  return first > last ? kNothing : intern({Kind::kBytes, first, last, characters});
}

Expr Expressions::literal(std::string_view text) {
  if (text.empty()) return kEmpty;
  auto found = known_texts_.find(std::string(text));
  if (found == known_texts_.end()) {
    texts_.emplace_back();
    found = known_texts_.emplace(text, texts_.size() - 1).first;
    texts_.back() = &found->first;
  }
  return intern({Kind::kLiteral, found->second});
}

std::pair<Expr, Expr> Expressions::head_and_tail(Expr expr) const {
  const Key& key = nodes_[expr].key;
  return key.kind == Kind::kSequence ? std::pair(key.a, key.b) : std::pair(expr, kEmpty);
}

// Sequences nest to the right, so a state acts as a stack: only its top is derived, however deep the JSON is.
Expr Expressions::sequence(Expr head, Expr tail) {
  if (head == kNothing || tail == kNothing) return kNothing;
  if (head == kEmpty) return tail;
  if (tail == kEmpty) return head;
  std::vector<Expr> before;
  for (; nodes_[head].key.kind == Kind::kSequence; head = nodes_[head].key.b)
    before.push_back(nodes_[head].key.a);
  tail = intern({Kind::kSequence, head, tail});
  for (; !before.empty(); before.pop_back()) tail = intern({Kind::kSequence, before.back(), tail});
  return tail;
}

Expr Expressions::sequence(const std::vector<Expr>& parts) {
  Expr tail = kEmpty;
  for (std::size_t i = parts.size(); i-- > 0;) tail = sequence(parts[i], tail);
  return tail;
}

// The members of a union or an intersection, flattened, sorted, and without duplicates or the identity.
std::vector<Expr> Expressions::flatten(Kind kind, const std::vector<Expr>& members) {
  std::vector<Expr> flat;
  for (const Expr member : members) {
    const Key& key = nodes_[member].key;
    if (key.kind == kind) {
      flat.insert(flat.end(), lists_[key.a].begin(), lists_[key.a].end());
    } else if (member != (kind == Kind::kAnyOf ? kNothing : kAnything)) {
      flat.push_back(member);
    }
  }
  spend(flat.size());
  std::sort(flat.begin(), flat.end());
  flat.erase(std::unique(flat.begin(), flat.end()), flat.end());
  return flat;
}

Expr Expressions::intern_list(Kind kind, std::vector<Expr> members) {
  if (members.size() == 1) return members[0];
  std::string name(reinterpret_cast<const char*>(members.data()), members.size() * sizeof(Expr));
  auto found = known_lists_.find(name);
  if (found == known_lists_.end()) {
    list_bytes_ += 2 * name.size() + 128;
    lists_.push_back(std::move(members));
    found = known_lists_.emplace(std::move(name), lists_.size() - 1).first;
  }
  return intern({kind, found->second});
}

Expr Expressions::any_of(const std::vector<Expr>& options) {
  const Nesting nesting(depth_);
  std::vector<Expr> flat = flatten(Kind::kAnyOf, options);
  if (flat.size() < 2) return flat.empty() ? kNothing : flat[0];
  if (flat[0] == kAnything || flat[1] == kAnything) return kAnything;
  join_heads(flat);
  join_repeats(flat);
  return intern_list(Kind::kAnyOf, flatten(Kind::kAnyOf, flat));
}

// ab|ac becomes a(b|c).
void Expressions::join_heads(std::vector<Expr>& options) {
  std::vector<std::int64_t> by_head;
  by_head.reserve(options.size());
  for (const Expr option : options)
    by_head.push_back(std::int64_t{head_and_tail(option).first} << 32 | option);
  std::sort(by_head.begin(), by_head.end());
  options.clear();
  for (std::size_t begin = 0, end = 0; begin < by_head.size(); begin = end) {
    const auto head = static_cast<Expr>(by_head[begin] >> 32);
    while (end < by_head.size() && by_head[end] >> 32 == head) ++end;
    if (end == begin + 1) {
      options.push_back(static_cast<Expr>(by_head[begin]));
      continue;
    }
    std::vector<Expr> tails;
    for (std::size_t i = begin; i < end; ++i)
      tails.push_back(head_and_tail(static_cast<Expr>(by_head[i])).second);
    options.push_back(sequence(head, any_of(tails)));
  }
}

// a{0,8}b|a{0,9}b becomes a{0,9}b. Without this, (\w+\s?){1,100} would keep an option for every count.
void Expressions::join_repeats(std::vector<Expr>& options) {
  std::vector<std::array<int, 4>> repeats;  // body, tail, min, max
  std::erase_if(options, [&](Expr option) {
    const auto [head, tail] = head_and_tail(option);
    const Key& key = nodes_[head].key;
    if (key.kind == Kind::kRepeat) repeats.push_back({key.a, tail, key.b, key.c});
    return key.kind == Kind::kRepeat;
  });
  std::sort(repeats.begin(), repeats.end());
  for (std::size_t i = 0; i < repeats.size();) {
    auto [body, tail, min, max] = repeats[i];
    for (; i < repeats.size() && repeats[i][0] == body && repeats[i][1] == tail && repeats[i][2] <= max; ++i)
      max = std::max(max, repeats[i][3]);
    options.push_back(sequence(repeat(body, min, max), tail));
  }
}

Expr Expressions::all_of(const std::vector<Expr>& members) {
  const Expr all = intersect(members);
  return is_live(all) ? all : kNothing;
}

Expr Expressions::intersect(const std::vector<Expr>& members) {
  if (std::ranges::count(members, kNothing) > 0) return kNothing;
  std::vector<Expr> flat = flatten(Kind::kAllOf, members);
  if (flat.empty()) return kAnything;
  const Expr all = intern_list(Kind::kAllOf, std::move(flat));
  return nodes_[all].min_length > nodes_[all].max_length ? kNothing : all;
}

// Whether an intersection is at most a length, one pattern and complements, so that lengths alone tell if it
// can be completed. The complements only forbid tags, which take a few characters to avoid.
bool Expressions::is_length_and_pattern(Expr intersection) const {
  return std::ranges::count_if(lists_[nodes_[intersection].key.a], [&](Expr member) {
           return nodes_[member].key.kind != Kind::kComplement;
         }) <= 2;
}

// Whether any string matches. An intersection can be empty without looking so, and a model that entered it
// could not finish. This is a best-first search towards the shortest match. A wrong "yes" still lets no
// invalid text through.
bool Expressions::is_live(Expr start) {
  const auto is_dead = [&](Expr expr) {
    return expr == kNothing || nodes_[expr].liveness == Liveness::kDead;
  };
  const auto needs_search = [&](Expr expr) {
    const Node& node = nodes_[expr];
    if (node.key.kind != Kind::kAllOf || node.liveness != Liveness::kUnknown || node.is_nullable)
      return false;
    const bool has_room = node.min_length > kAmpleRoom && node.max_length - node.min_length > kAmpleRoom;
    return !has_room || !is_length_and_pattern(expr);
  };
  if (is_dead(start) || !needs_search(start)) return !is_dead(start);

  std::unordered_map<Expr, Expr> parents{{start, kNothing}};
  const auto found_live = [&](Expr last) {
    for (; last != kNothing; last = parents[last]) nodes_[last].liveness = Liveness::kLive;
    return true;
  };
  const auto distance = [&](Expr state) {
    std::int64_t sum = 0;
    for (const Expr member : lists_[nodes_[state].key.a]) sum += nodes_[member].min_length;
    return sum;
  };
  std::priority_queue<std::tuple<std::int64_t, Expr, int>> open;  // -distance, state, the next byte to try
  open.emplace(0, start, 0);
  for (int searched = 0; !open.empty(); ++searched) {
    auto [priority, state, byte] = open.top();
    open.pop();
    if (searched == kMaxSearched) return found_live(state);
    for (bool is_nearer = false; byte < 256 && !is_nearer; byte = range_end(state, byte)) {
      const Expr next = intersect(derive_members(state, byte));
      if (is_dead(next)) continue;
      if (!needs_search(next)) return found_live(state);
      if (!parents.emplace(next, state).second) continue;
      open.emplace(-distance(next), next, 0);
      is_nearer = distance(next) < distance(state);
    }
    if (byte < 256) open.emplace(-distance(state), state, byte);
  }
  for (const auto& [state, parent] : parents) nodes_[state].liveness = Liveness::kDead;
  return false;
}

// Only repeat counts near the top of the stack change as text is consumed, so the recursion is bounded:
// `visits` is divided among the parts until none is left.
Expr Expressions::within_horizon(Expr expr, int horizon, int visits) {
  if (visits == 0) return expr;
  const auto [kind, a, b, c] = nodes_[expr].key;
  const auto each = [&](std::vector<Expr> members, int own_horizon) {
    const int share = visits / static_cast<int>(members.size());
    for (Expr& member : members) member = within_horizon(member, own_horizon, share);
    return members;
  };
  if (kind == Kind::kRepeat) return c > horizon ? repeat(a, std::min(b, horizon + 1)) : expr;
  if (kind == Kind::kExcept) return except(within_horizon(a, horizon, visits / 2), b);
  if (kind == Kind::kSequence)
    return sequence(within_horizon(a, horizon, visits / 2), within_horizon(b, horizon, visits / 2));
  if (kind == Kind::kAnyOf && lists_[a].size() <= kFewOptions) return any_of(each(lists_[a], horizon));
  if (kind != Kind::kAllOf || !is_length_and_pattern(expr)) return expr;

  // The length also decides whether the pattern can still be finished, so it must leave room for that.
  std::int64_t room = horizon + kAmpleRoom;
  for (const Expr member : lists_[a]) {
    if (nodes_[member].key.kind != Kind::kComplement) room += std::int64_t{2} * nodes_[member].farthest_end;
  }
  if (room >= kUnbounded) return expr;
  const std::vector<Expr> members = each(lists_[a], static_cast<int>(room));
  // Once the length is unbounded, the pattern's own repeat counts need no such extra room.
  const bool is_length_free = std::ranges::any_of(members, [&](Expr member) {
    while (nodes_[member].key.kind == Kind::kSequence && nodes_[member].farthest_end <= 1)
      member = nodes_[member].key.b;
    const Key& key = nodes_[member].key;
    return key.kind == Kind::kRepeat && key.b == 0 && key.c == kUnbounded && nodes_[key.a].max_length == 1;
  });
  return intersect(is_length_free ? each(members, horizon + kAmpleRoom) : members);
}

Expr Expressions::complement(Expr expr) {
  const Key key = nodes_[expr].key;
  return key.kind == Kind::kComplement ? key.a : intern({Kind::kComplement, expr});
}

Expr Expressions::except(Expr body, Expr forbidden) {
  if (body == kNothing || forbidden == kAnything) return kNothing;
  return forbidden == kNothing ? body : intern({Kind::kExcept, body, forbidden});
}

Expr Expressions::repeat(Expr body, int min, int max) {
  if (min > max) return kNothing;
  if (is_nullable(body)) min = 0;
  if (max == 0 || body == kEmpty || body == kNothing) return min == 0 ? kEmpty : kNothing;
  return min == 1 && max == 1 ? body : intern({Kind::kRepeat, body, min, max});
}

Expr Expressions::rule(Expr body) { return body == kNothing ? kNothing : intern({Kind::kRule, body}); }

Expr Expressions::declare_rule() {
  rules_.push_back(kNothing);
  return intern({Kind::kDeclared, 0, static_cast<int>(rules_.size() - 1)});
}

Expr Expressions::derive(Expr expr, std::string_view text) {
  for (const char byte : text) expr = derive(expr, static_cast<unsigned char>(byte));
  return expr;
}

Expr Expressions::derive(Expr expr, int byte) {
  const Key key = nodes_[expr].key;
  switch (key.kind) {
    case Kind::kNothing:
    case Kind::kEmpty:
      return kNothing;
    case Kind::kBytes:
      return key.a <= byte && byte <= key.b ? kEmpty : kNothing;
    case Kind::kLiteral: {
      const std::string& text = *texts_[key.a];
      if (static_cast<unsigned char>(text[key.b]) != byte) return kNothing;
      return key.b + 1 == std::ssize(text) ? kEmpty : intern({Kind::kLiteral, key.a, key.b + 1});
    }
    case Kind::kRemainder:
      return byte < '0' || byte > '9' ? expr : intern({key.kind, key.a, (key.b * 10 + byte - '0') % key.a});
    case Kind::kSequence:
      return derive_sequence(expr, byte);
    default:
      break;
  }
  const std::int64_t edge = std::int64_t{expr} << 8 | range_begin(expr, byte);
  if (const auto found = derivatives_.find(edge); found != derivatives_.end()) return found->second;
  const Expr next = derive_compound(expr, byte);
  if (derivatives_.size() == kMaxDerivatives) derivatives_.clear();
  return derivatives_[edge] = next;
}

Expr Expressions::derive_sequence(Expr expr, int byte) {
  std::vector<Expr> options;
  for (;; spend(1)) {
    const auto [head, tail] = head_and_tail(expr);
    const Expr next = sequence(derive(head, byte), tail);
    const bool is_last = tail == kEmpty || !is_nullable(head);
    if (is_last && options.empty()) return next;
    if (next != kNothing) options.push_back(next);
    if (is_last) return any_of(options);
    expr = tail;
  }
}

std::vector<Expr> Expressions::derive_members(Expr expr, int byte) {
  std::vector<Expr> members = lists_[nodes_[expr].key.a];
  spend(members.size());
  for (Expr& member : members) member = derive(member, byte);
  return members;
}

Expr Expressions::derive_compound(Expr expr, int byte) {
  const Nesting nesting(depth_);
  const auto [kind, a, b, c] = nodes_[expr].key;
  switch (kind) {
    case Kind::kAnyOf:
      return any_of(derive_members(expr, byte));
    case Kind::kAllOf:
      return all_of(derive_members(expr, byte));
    case Kind::kComplement:
      return complement(derive(a, byte));
    case Kind::kExcept:
      return except(derive(a, byte), derive(b, byte));
    case Kind::kRepeat:
      return sequence(derive(a, byte), repeat(a, std::max(b - 1, 0), c == kUnbounded ? c : c - 1));
    default:
      return derive(kind == Kind::kRule ? a : rules_[b], byte);
  }
}

}  // namespace forerun::automaton
