#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "checkpoint/quantization.h"
#include "io/fields.h"
#include "layers/gqa_attention.h"
#include "layers/mamba2.h"
#include "models/decoder_spec.h"

// Reads the fields of config.json that several families share.
namespace forerun {

// Far above any real model, and low enough that no product of sizes overflows.
constexpr int kMaxHidden = 1 << 15;
constexpr int kMaxWidth = 1 << 18;
constexpr int kMaxExpertWidth = kMaxWidth / 64;
constexpr int kMaxHeads = 1024;
constexpr int kMaxExperts = 4096;

class ConfigFields : public Fields {
 public:
  // `source` names the file in errors.
  ConfigFields(Json config, const std::string& source);

  const std::string& source() const { return source_; }
  // `defaults` is a JSON object with values for fields that are absent or null: those of the family's config
  // class in transformers.
  ConfigFields with_defaults(const char* defaults) const;
  // Copies the value of `key`, if there is one, to `usual`, the name that other families give that field.
  ConfigFields with_alias(const char* usual, const char* key) const;

 private:
  ConfigFields(std::shared_ptr<const Json> config, const std::string& source)
      : Fields(*config, source + ": "), config_(std::move(config)), source_(source) {}

  std::shared_ptr<const Json> config_;
  std::string source_;
};

// A whole number from 1 to `limit`.
int read_size(const Fields& fields, const char* key, int limit, std::optional<int> otherwise = {});

DecoderConfig read_decoder_config(const ConfigFields& fields);
// The number of the residual's streams, which is under `key`.
int read_streams(const Fields& fields, const char* key, int hidden);
Heads read_heads(const Fields& fields, const DecoderConfig& decoder);
// The RoPE of a layer with that sliding window, which is 0 for full attention.
Rope read_layer_rope(const Fields& fields, int window, int head_dim, int rotary_dim = 0);
// Reads the heads and RoPE. The family adds biases and norms.
GqaConfig read_gqa(const Fields& fields, const DecoderConfig& decoder, int window = 0);
// The same for a family with partial RoPE, by default on that `share` of each head.
GqaConfig read_partial_gqa(const Fields& fields, const DecoderConfig& decoder, double share, int window = 0);
void read_attention_bias(const Fields& fields, GqaConfig& attention);
// The number of experts is under `key`.
Routing read_routing(const Fields& fields, const char* key);
// DeepSeek-V3's routing, which other families have adopted: sigmoid scores, a bias, and groups.
Routing read_sigmoid_routing(const Fields& fields);
void read_expert_groups(const Fields& fields, Routing& routing);

// The keys under which a family gives Mamba-2's sizes.
struct MambaKeys {
  const char* heads;
  const char* groups;
  const char* state;
  const char* taps;
  const char* conv_bias;
  const char* projection_bias;
};
Mamba2Config read_mamba2(const Fields& fields, const DecoderConfig& decoder, const MambaKeys& keys,
                         int head_dim);

// A list with one of `allowed` for each layer. It is empty if the config has none.
std::vector<std::string> read_layer_list(const Fields& fields, const char* key, int layers,
                                         const std::vector<std::string>& allowed);

// For each layer, whether layer_types gives it `type` and not full_attention. Without that list, every
// `period`-th layer has full attention.
std::vector<bool> read_layer_types(const Fields& fields, int layers, const char* type, int period);

}  // namespace forerun
