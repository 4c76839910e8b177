#pragma once

#include <cstddef>
#include <cstdint>
#include <set>
#include <string>
#include <string_view>
#include <vector>

namespace forerun {

struct PickleValue {
  enum class Kind { kNone, kInteger, kText, kGlobal, kTuple, kDict, kCall, kPersistentId };

  Kind kind = Kind::kNone;
  std::int64_t integer = 0;  // also holds booleans
  std::string text;          // for a global: "module.name"
  // Indices into Pickle::values. A dict alternates keys and values, a call has the global and the tuple of
  // its arguments, and a persistent id has its one value.
  std::vector<std::size_t> items;
};

// A parsed Python pickle. Values refer to each other by index and may form cycles. The list is flat, so
// nesting needs no depth limit.
struct Pickle {
  std::vector<PickleValue> values;
  std::size_t root = 0;
};

// Parses the subset of the binary protocols that a dict of tensors needs. Calls are recorded, never executed.
// A collections.OrderedDict becomes a dict and loses its attributes; any other global must be in `allowed`.
// `source` names the bytes in errors.
Pickle parse_pickle(std::string_view bytes, const std::set<std::string>& allowed, std::string_view source);

}  // namespace forerun
