#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "io/files.h"
#include "layers/rope.h"
#include "ops/op.h"
#include "ops/operands.h"

namespace forerun {

class Tensors;
class WeightLoader;
class Wiring;
struct Layers;

struct LayerConfig {
  int window = 0;  // 0 for full attention
  int rope = 0;    // in ModelConfig::ropes
  bool has_experts = false;
  bool is_recurrent = false;
  bool expires = false;  // its KV has blocks of its own, which go back once they have left the window
  int kv_heads = 0;      // these two if they are not the model's
  int head_width = 0;
  bool keys_are_values = false;  // before their norms
  bool has_kv = true;
  int kv_from = -1;  // else the layer whose KV it reads, unless that is another model's
  int inner_factor = 1;
};

// A part of so many things.
struct Slice {
  int first;
  int count;
  int whole;
};

// After the prefix of their layer.
struct ExpertNames {
  std::string router = "mlp.gate";
  std::string experts = "mlp.experts.";
  std::string gate_up = "gate_up_proj";  // these two after `experts`, if one tensor has all
  std::string down = "down_proj";
  std::string shared = "mlp.shared_experts.";
  // These only if the model has them.
  std::string shared_gate;
  std::string gains;         // of each expert's weight
  bool are_stacked = false;  // else the files show whether they are
};

struct ExpertConfig {
  Routing routing;
  int inner = 0;
  int shared_inner = 0;            // of an MLP that every row gets beside them
  bool has_bias = false;           // that steers the choice
  bool has_linear_biases = false;  // in the router and both products
  bool is_beside_mlp = false;
  ExpertNames names;
  std::optional<Slice> own;  // in the shape of a shard

  Slice held() const { return own.value_or(Slice{0, routing.experts, routing.experts}); }
};

struct LatentConfig {
  MlaShape shape;
  int query_rank = 0;  // 0 if queries come straight from the stream
  // Only a drafter's window attention has these: groups of heads, each with its own narrow output.
  int output_groups = 0;
  int output_rank = 0;
};

// Granite's constant factors.
struct Gains {
  float embedding = 1;
  float scores = 1;    // beyond 1 / sqrt(width)
  float branches = 1;  // of attention and experts
  float logits = 1;
};

// The shape of a decoder.
struct ModelConfig {
  int vocabulary = 0;
  int hidden = 0;
  int inner = 0;
  Heads heads;  // without a stride; with latent attention, the width is the rotated part's
  std::vector<LayerConfig> layers;
  std::vector<Rope> ropes;
  int max_length = 0;
  float norm_epsilon = 0;
  bool tied_head = false;
  bool qkv_bias = false;
  bool output_bias = false;
  bool mlp_bias = false;
  bool head_norms = false;
  ExpertConfig experts;
  std::optional<LatentConfig> latent;
  Gains gains;
  bool widens_bytes = false;  // the checkpoint's 8-bit layers take their inputs unrounded
  bool announces_mtp = false;
  bool is_trainable = false;  // `forerun train` knows its family

  DeltaShape recurrent;
  Gate gate;
  float norm_offset = 0;  // is added to the norms' stored scales
  int rotated_width = 0;  // if RoPE turns only so many first elements of a head
  bool gates_attention = false;
  bool has_sinks = false;
  bool value_norms = false;
  bool scales_scores = true;  // by 1 / sqrt(width)
  float logit_cap = 0;
  // For a family whose tensors are not laid out as usual, and for one whose layers are not wired so.
  std::function<std::unique_ptr<Tensors>(Tensors& stored)> view;
  std::function<std::unique_ptr<Wiring>(WeightLoader& loader, Layers& layers, const Wiring* original)> wire;

  Heads heads_of(const LayerConfig& layer) const;
  int expiring_window() const;  // the widest, or 0
  int recurrent_layers() const;
  double state_bytes() const;  // of those layers, for one request

  // Of the layers' matrices that one row meets, of one expert in all layers, and of one table the size of the
  // head.
  std::int64_t layer_parameters() const;
  std::int64_t expert_parameters() const;
  std::int64_t head_parameters() const { return std::int64_t{vocabulary} * hidden; }
  // What a step reads: of the weights if they are in bf16, and of the KV for each token of context.
  double step_bytes() const { return 2.0 * static_cast<double>(layer_parameters() + head_parameters()); }
  double cell_bytes(const LayerConfig& layer) const;
  double token_bytes() const;
  double lasting_token_bytes() const;  // without layers that expire, unless all do
};

// The shape, for people.
std::string describe(const ModelConfig& config);

// `source` names the config.json in errors.
ModelConfig read_model_config(const Json& config, const std::string& source);

// The config with the fields of its text_config, if it has one, laid over its own.
Json text_config_of(const Json& config);

}  // namespace forerun
