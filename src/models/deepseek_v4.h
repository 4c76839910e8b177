#pragma once

#include "layers/compressed_attention.h"
#include "layers/moe.h"
#include "models/config_fields.h"

namespace forerun {

// The layer of DeepSeek-V4, and of its MTP and DSpark drafters.
struct DeepSeekV4Layer : DecoderLayer {
  struct Config {
    StreamsConfig streams;
    CompressedAttentionConfig attention;
    MoeConfig moe;
  };

  ManifoldHyperConnection around_attention;
  RmsNorm attention_norm;
  CompressedAttention attention;
  ManifoldHyperConnection around_moe;
  RmsNorm moe_norm;
  Moe moe;
  bool routes_by_token;

  DeepSeekV4Layer(const Builder& b, const Config& c);

  void attend(const Forward& f, Matrix streams) const override;
  void feed_forward(const Forward& f, Matrix streams) const override;
  void store_kv(const Forward& f, Matrix streams) const override;

 private:
  void add_experts(const Forward& f, Matrix streams) const;
};

struct DeepSeekV4Config : DecoderConfig {
  std::vector<DeepSeekV4Layer::Config> layers;
  DeepSeekV4Layer::Config drafter_layer;  // it has only a sliding window, and scored routing
};

DeepSeekV4Config read_deepseek_v4_config(const ConfigFields& given);

std::unique_ptr<HyperConnection> make_deepseek_v4_output(const Builder& b, const StreamsConfig& streams);

}  // namespace forerun
