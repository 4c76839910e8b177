#pragma once

#include <utility>
#include <variant>

#include "support/backends.h"
#include "support/observed_backend.h"

// Every kernel op has a suite of conformance cases, which runs on each fast back end:
//
//   FORERUN_CONFORMANCE_TEST(FooOp, MatchesTheReference) { ... }  // the first case declares the suite
//   TEST_P(FooOpTest, HandlesPadding) { ... }                     // any further cases
//
// Write them in namespace forerun, outside any anonymous namespace.
namespace forerun {

// Only FORERUN_CONFORMANCE_TEST(T, ...) defines this. conformance.cc calls it for every kernel op, so an op
// without cases is an undefined symbol.
template <class T>
void require_conformance_cases();

// Fails a case that never enqueues a T on backend().
template <class T>
class Conformance : public OnEachBackend {
 protected:
  void SetUp() override {
    OnEachBackend::SetUp();
    if (IsSkipped()) return;
    backend_ = std::make_unique<ObservedBackend>(
        std::move(backend_), [this](const Op& op) { ran_own_op_ |= std::holds_alternative<T>(op); });
  }

  void TearDown() override {
    EXPECT_TRUE(ran_own_op_ || IsSkipped()) << "this case never enqueued its suite's op on backend()";
  }

 private:
  bool ran_own_op_ = false;
};

#define FORERUN_CONFORMANCE_TEST(op, name)    \
  template <>                                 \
  void require_conformance_cases<op>() {}     \
  using op##Test = Conformance<op>;           \
  FORERUN_TEST_ON(op##Test, fast_backends()); \
  TEST_P(op##Test, name)

}  // namespace forerun
