#pragma once

#include <cstdint>

namespace forerun {

// Steps that scan a vocabulary or a context are written once, for a team of threads that all make the same
// calls. On a GPU the team is a thread block; this is the team of one.
struct SoloTeam {
  static int rank() { return 0; }
  static int size() { return 1; }
  static void sync() {}
  // The largest of the members' values. Also a barrier.
  static std::uint64_t max(std::uint64_t value) { return value; }
  // The sum of the values of lower ranks, and of all in `total`. Also a barrier.
  static std::uint64_t sum_before(std::uint64_t value, std::uint64_t& total) {
    total = value;
    return 0;
  }
  // Atomic. Returns the old value.
  template <class T>
  static T add(T* target, T value) {
    const T old = *target;
    *target = old + value;
    return old;
  }
};

}  // namespace forerun
