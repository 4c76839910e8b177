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
  std::int64_t integer = 0;  // booleans too
  std::string text;          // a global's is module.name
  // Places in Pickle::values. A dict has keys and values in turn, a call has the global and the tuple of its
  // arguments, and a persistent id has its one value.
  std::vector<std::size_t> items;
};

// What a Python pickle describes. Values refer to each other by place and may form cycles; being flat, they
// need no limit on depth.
struct Pickle {
  std::vector<PickleValue> values;
  std::size_t root = 0;
};

// Reads the part of the binary protocols that a dict of tensors needs. Calls are recorded and never made.
// A collections.OrderedDict becomes a dict and loses its attributes; any other global must be in `allowed`.
// `source` names the bytes in errors.
Pickle parse_pickle(std::string_view bytes, const std::set<std::string>& allowed, std::string_view source);

}  // namespace forerun
