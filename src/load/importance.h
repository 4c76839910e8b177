#pragma once

#include "models/model.h"

namespace forerun {

// Runs a few hundred random tokens through the model, and returns the importance of each input of its int4
// weights. All ranks must call it together.
Importances measure_importances(const Model& model);

}  // namespace forerun
