#pragma once

#include "layers/gqa_attention.h"
#include "layers/mlp.h"
#include "models/decoder_spec.h"

namespace forerun {

// The parts of a Gemma layer: attention and an MLP, each with a norm before and after it. A sublayer writes
// to branch(), and add_branch() takes that to the residual stream.
struct SandwichNormLayer : DecoderLayer {
  RmsNorm before_attention;
  GqaAttention attention;
  RmsNorm after_attention, before_mlp;
  Mlp mlp;
  RmsNorm after_mlp;
  Scratch<Matrix> branch_buffer;

  SandwichNormLayer(const Builder& b, const NormConfig& norm, const GqaConfig& attention_config,
                    const MlpConfig& mlp_config)
      : before_attention(b / "input_layernorm", norm),
        attention(b / "self_attn", attention_config),
        after_attention(b / "post_attention_layernorm", norm),
        before_mlp(b / "pre_feedforward_layernorm", norm),
        mlp(b / "mlp", mlp_config),
        after_mlp(b / "post_feedforward_layernorm", norm),
        branch_buffer(b.f32("branch", norm.size)) {}

  Matrix branch(const Forward& f, Matrix residual) const { return f[branch_buffer].first(residual.rows); }

  // residual = scale * (residual + norm(branch))
  void add_branch(const Forward& f, const RmsNorm& norm, Matrix residual, float scale) const {
    norm.in_place(f, branch(f, residual));
    f.enqueue(ScaleAddOp{branch(f, residual), scale, residual, scale});
  }
};

}  // namespace forerun
