#pragma once

namespace forerun {

[[noreturn]] void abort_on_broken_invariant(const char* condition, const char* file, int line);

}  // namespace forerun

// Asserts an invariant that no input can break. Bad input throws instead: see fail().
#define FORERUN_CHECK(condition) \
  ((condition) ? void(0) : ::forerun::abort_on_broken_invariant(#condition, __FILE__, __LINE__))
