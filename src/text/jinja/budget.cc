#include "text/jinja/budget.h"

#include "base/check.h"
#include "base/fail.h"

namespace forerun::jinja {
namespace {

constexpr size_t kMaxHeldBytes = 8 * kMaxValueBytes;

thread_local Budget* current = nullptr;

}  // namespace

Budget::Budget() {
  FORERUN_CHECK(current == nullptr);
  current = this;
}

Budget::~Budget() { current = nullptr; }

void spend(size_t work) {
  if (!current) return;
  current->work_ += work;
  if (current->work_ > kMaxSteps * kStepWork) fail("the template takes more than {} steps", kMaxSteps);
}

Lease::Lease(size_t bytes) : budget_(current) { resize(bytes); }

Lease::~Lease() {
  if (budget_) budget_->held_ -= bytes_;
}

void Lease::resize(size_t bytes) {
  if (!budget_) return;
  const size_t held = budget_->held_ - bytes_ + bytes;
  if (held > kMaxHeldBytes) fail("the template holds more than {} MiB at once", kMaxHeldBytes >> 20);
  budget_->held_ = held;
  bytes_ = bytes;
}

}  // namespace forerun::jinja
