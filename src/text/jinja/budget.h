#pragma once

#include <cstddef>

namespace forerun::jinja {

#ifdef FUZZING_BUILD_MODE_UNSAFE_FOR_PRODUCTION
// An instrumented build takes minutes to reach the real limits, which a fuzzer cannot tell from a hang.
inline constexpr size_t kMaxSteps = 100'000;
inline constexpr size_t kMaxValueBytes = 1 << 20;
#else
// This many steps take a few seconds. Some real templates are quadratic in the number of messages.
inline constexpr size_t kMaxSteps = 50'000'000;
inline constexpr size_t kMaxValueBytes = 64 << 20;  // the text of a million tokens, many times over
#endif

// The unit of work is the time that copying one byte takes.
inline constexpr size_t kStepWork = 256;  // an expression or a statement
inline constexpr size_t kItemWork = 32;   // copying or comparing an item, or decoding a byte

// Limits the time and memory of the rendering on this thread. It is thread-local because every operation on
// values is charged to it, however deep inside a filter. It must outlive the values made under it.
class Budget {
 public:
  Budget();
  Budget(const Budget&) = delete;
  Budget& operator=(const Budget&) = delete;
  ~Budget();

 private:
  friend class Lease;
  friend void spend(size_t work);

  size_t work_ = 0;
  size_t held_ = 0;
};

// Charges work to this thread's Budget, if there is one. Throws once the budget is used up.
void spend(size_t work);

// Counts bytes against the Budget's memory limit for as long as the Lease lives.
class Lease {
 public:
  explicit Lease(size_t bytes = 0);
  Lease(const Lease&) = delete;
  Lease& operator=(const Lease&) = delete;
  ~Lease();

  void resize(size_t bytes);

 private:
  Budget* budget_;
  size_t bytes_ = 0;
};

}  // namespace forerun::jinja
