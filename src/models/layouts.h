#pragma once

#include <optional>
#include <string>

#include "models/decoder_spec.h"

// Which tensor, data, context and expert parallel layouts a model can run in.
namespace forerun {

// A rank's rows of the head. All ranks but the last have the same number.
Slice head_slice(int vocabulary, int rank, int ranks);

// Why the model cannot run in that layout, if it cannot.
std::optional<std::string> find_layout_error(const RankLayout& layout, const DecoderSpec& spec);
// A valid layout for that many ranks, with as much tensor parallelism as the model allows.
std::optional<RankLayout> suggest_layout(int ranks, const DecoderSpec& spec);

// The first layer of each pipeline stage, and then the number of layers. The largest stage has as few weights
// as it can, with the embedding and the head in the last. Empty if the model cannot have so many stages.
std::vector<int> stage_edges(const ModelInfo& model, int stages);

}  // namespace forerun
