#pragma once

#include <gtest/gtest.h>

#include <memory>
#include <string>
#include <vector>

#include "backend/arena.h"
#include "backend/reference/reference_backend.h"

namespace forerun {

// Runs a suite on every back end, and on the CPU with every instruction set. Those that this machine lacks
// are skipped.
class OnEachBackend : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override;

  Backend& backend() { return *backend_; }
  static std::unique_ptr<Backend> with_threads(int threads);

  std::unique_ptr<Backend> reference_ = make_reference_backend();
  std::unique_ptr<Backend> backend_;
};

std::vector<std::string> fast_backends();  // all but the reference
std::vector<std::string> all_backends();

#define FORERUN_TEST_ON(suite, names) \
  INSTANTIATE_TEST_SUITE_P(On, suite, testing::ValuesIn(names), [](const auto& about) { return about.param; })

}  // namespace forerun
