#pragma once

#include <memory>

#include "text/constraint.h"

namespace forerun {

// Allows the answers that one of the two allows.
std::unique_ptr<Constraint> either_constraint(std::unique_ptr<Constraint> first,
                                              std::unique_ptr<Constraint> second);

}  // namespace forerun
