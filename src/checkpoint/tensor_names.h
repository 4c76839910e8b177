#pragma once

#include <array>
#include <string>

#include "io/safetensors.h"

// Gives every family's embedding, layers, final norm and head Llama's names.
namespace forerun {

// The canonical names of all vision towers' tensors start with one of these.
inline constexpr std::array kTowerPrefixes{
    "model.vision_model.",          "model.connector.",   "model.visual.", "model.vision_tower.",
    "model.multi_modal_projector.", "model.embed_vision."};

// Also removes the "language_model." that multimodal checkpoints have in their names.
std::string canonical_name(const std::string& name);

void use_canonical_names(Checkpoint& checkpoint);
// The same for a decoder or a BERT that may have been saved with a head or without.
void use_pooling_names(Checkpoint& checkpoint);

}  // namespace forerun
