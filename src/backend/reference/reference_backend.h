#pragma once

#include <memory>

#include "backend/backend.h"

namespace forerun {

// Plain loops in double precision: the reference that the fast back ends are tested against. It claims to run
// ahead, so the engine drives it as it drives a GPU: a round ahead, padded and through graphs. A graph
// replays the arguments that were captured, which exposes host values baked into one.
std::unique_ptr<Backend> make_reference_backend();

}  // namespace forerun
