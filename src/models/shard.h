#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>

#include "comm/layout.h"
#include "models/config.h"
#include "checkpoint/tensors.h"

namespace forerun {

// What one rank has of a model's layers.
struct Shard {
  Shard(const ModelConfig& whole, const RankLayout& layout, int rank);

  ModelConfig narrow(ModelConfig whole) const;  // to the shape of its layers
  // Gives the tensors of that shape. `whole` must outlive it.
  std::unique_ptr<Tensors> cut(Tensors& whole, const Notify& notify) const;

  Slice queries;  // heads
  Slice kv;
  std::map<int, Slice> layer_kv;  // of layers that have their own number
  Slice recurrent_keys;
  Slice inner;
  Slice shared_inner;
  Slice experts;
  Slice expert_inner;
  bool adds_biases;  // of the products whose inputs are cut
};

// A rank's rows of the head. All but the last have the same number.
Slice head_slice(int vocabulary, int rank, int ranks);

// Why the model cannot run so, if it cannot.
std::optional<std::string> find_fault(const RankLayout& layout, const ModelConfig& config);
// One for so many ranks, with as much tensor parallelism as the model takes.
std::optional<RankLayout> suggest_layout(int ranks, const ModelConfig& config);

}  // namespace forerun
