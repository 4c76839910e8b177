#include "backend/conformance.h"

namespace forerun {
namespace {

template <class T>
void require_cases_unless_portable() {
  if constexpr (!PortableOp<T>) require_conformance_cases<T>();
}

// The linker does the checking: this test only has to build.
TEST(KernelOps, AllHaveConformanceCases) {
  []<class... T>(std::variant<T...>*) {
    (require_cases_unless_portable<T>(), ...);
  }(static_cast<Op*>(nullptr));
}

}  // namespace
}  // namespace forerun
