#include "base/check.h"

#include <cstdio>
#include <cstdlib>

namespace forerun {

void abort_on_broken_invariant(const char* condition, const char* file, int line) {
  std::fprintf(stderr, "forerun: internal error at %s:%d: %s does not hold\n", file, line, condition);
  std::abort();
}

}  // namespace forerun
