#pragma once

#include <optional>

#include "layers/moe.h"
#include "models/decoder_spec.h"

namespace forerun {

// The decoder layer of most families: attention of one kind, then an MLP or an MoE, each after an RMSNorm.
template <class AttentionKind>
struct PreNormLayer final : DecoderLayer {
  struct Config {
    NormConfig norm;
    typename AttentionKind::Config attention;
    MlpConfig mlp;
    std::optional<MoeConfig> moe;  // in place of the MLP
  };

  RmsNorm attention_norm;
  AttentionKind attention;
  RmsNorm mlp_norm;
  std::unique_ptr<Sublayer> mlp;

  PreNormLayer(const Builder& b, const Config& c, const char* attention_module = "self_attn")
      : attention_norm(b / "input_layernorm", c.norm),
        attention(b / attention_module, c.attention),
        mlp_norm(b / "post_attention_layernorm", c.norm),
        mlp(c.moe ? std::unique_ptr<Sublayer>(std::make_unique<Moe>(b / "mlp", *c.moe))
                  : std::make_unique<Mlp>(b / "mlp", c.mlp)) {}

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
      return std::make_unique<PreNormLayer>(b, is_moe ? c : Config{c.norm, c.attention, c.mlp});
    };
  }
};

}  // namespace forerun
