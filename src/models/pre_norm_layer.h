#pragma once

#include <optional>

#include "layers/moe.h"
#include "models/decoder_spec.h"

namespace forerun {

struct LayerNames {
  std::string attention_norm = "input_layernorm";
  std::string attention = "self_attn";
  std::string mlp_norm = "post_attention_layernorm";
  std::string mlp = "mlp";
};

// The decoder layer of most families: attention of one kind, then an MLP or an MoE, each after an RMSNorm.
template <class AttentionKind>
struct PreNormLayer final : DecoderLayer {
  struct Config {
    NormConfig norm;
    typename AttentionKind::Config attention;
    MlpConfig mlp;
    std::optional<MoeConfig> moe;  // in place of the MLP
    LayerNames names;
  };

  RmsNorm attention_norm;
  AttentionKind attention;
  RmsNorm mlp_norm;
  std::unique_ptr<Sublayer> mlp;

  PreNormLayer(const Builder& b, const Config& c)
      : attention_norm(b / c.names.attention_norm, c.norm),
        attention(b / c.names.attention, c.attention),
        mlp_norm(b / c.names.mlp_norm, c.norm),
        mlp(make_mlp_or_moe(b / c.names.mlp, c.mlp, c.moe)) {}

  void attend(const Forward& f, Matrix residual) const override {
    attention(f, attention_norm.deferred(f, residual), add_to(residual));
  }

  void feed_forward(const Forward& f, Matrix residual) const override {
    (*mlp)(f, mlp_norm.deferred(f, residual), add_to(residual));
  }

  void store_kv(const Forward& f, Matrix residual) const override {
    attention.store_kv(f, attention_norm(f, residual));
  }

  // A DecoderSpec::make_mtp_layer for layers with this config.
  static auto mtp_maker(const Config& c) {
    return [c](const Builder& b, bool is_moe) {
      return std::make_unique<PreNormLayer>(b, is_moe ? c : Config{c.norm, c.attention, c.mlp, {}, c.names});
    };
  }
};

}  // namespace forerun
