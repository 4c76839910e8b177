#pragma once

#include <string>

#include "io/safetensors.h"

// Gives every family's embedding, layers, final norm and head Llama's names.
namespace forerun {

// Also removes the "language_model." that multimodal checkpoints have in their names.
std::string canonical_name(const std::string& name);

void use_canonical_names(Checkpoint& checkpoint);
// The same for a decoder or a BERT that may have been saved with a head or without.
void use_pooling_names(Checkpoint& checkpoint);

}  // namespace forerun
