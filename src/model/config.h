#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "backend/operands.h"
#include "io/files.h"
#include "model/rope.h"
#include "step/row_rule.h"

namespace forerun {

struct LayerConfig {
  int window = 0;  // 0 for full attention
  int rope = 0;    // in ModelConfig::ropes
  bool has_experts = false;
};

// A part of so many things.
struct Slice {
  int first;
  int count;
  int whole;
};

struct ExpertConfig {
  Routing routing;
  int inner = 0;
  int shared_inner = 0;  // of an MLP that every row gets beside them
  bool has_bias = false;
  bool has_granite_names = false;
  std::optional<Slice> own;  // in the shape of a shard

  Slice held() const { return own.value_or(Slice{0, routing.experts, routing.experts}); }
};

struct LatentConfig {
  LatentShape shape;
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
  Heads heads;  // the stride is the back end's to set; with latent attention, the width is the rotated part's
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

  // Of the layers' matrices that one row meets, of one expert in all layers, and of one table the size of the
  // head.
  std::int64_t layer_parameters() const;
  std::int64_t expert_parameters() const;
  std::int64_t head_parameters() const { return std::int64_t{vocabulary} * hidden; }
  // What a step reads: of the weights if they are in bf16, and of the KV for each token of context.
  double step_bytes() const { return 2.0 * static_cast<double>(layer_parameters() + head_parameters()); }
  double cell_bytes() const {
    if (latent) return 2.0 * latent->shape.cell_width();
    return 2.0 * heads.kv * (heads.in_bytes ? heads.width + 4 : 2 * heads.width);
  }
  double token_bytes() const { return cell_bytes() * static_cast<double>(layers.size()); }
};

// The shape, for people.
std::string describe(const ModelConfig& config);

// `source` names the config.json in errors.
ModelConfig read_model_config(const Json& config, const std::string& source);

// The config with the fields of its text_config, if it has one, laid over its own.
Json text_config_of(const Json& config);

}  // namespace forerun
