#pragma once

#include <memory>

#include "text/constraint.h"

namespace forerun {

// The union of two constraints: allows any output that either allows.
std::unique_ptr<Constraint> either_constraint(std::unique_ptr<Constraint> first,
                                              std::unique_ptr<Constraint> second);

}  // namespace forerun
