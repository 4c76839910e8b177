// Gemma 3: a norm before and after each sublayer, and five sliding-window layers for each full one.
#include <cmath>

#include "models/registry.h"
#include "models/sandwich_norm_layer.h"

namespace forerun {
namespace {

struct Gemma3Layer final : SandwichNormLayer {
  struct Config {
    NormConfig norm;
    GqaConfig attention;
    MlpConfig mlp;
  };

  Gemma3Layer(const Builder& b, const Config& c) : SandwichNormLayer(b, c.norm, c.attention, c.mlp) {}

  void attend(const Forward& f, Matrix residual) const override {
    add(f, before_attention, attention, after_attention, residual);
  }
  void feed_forward(const Forward& f, Matrix residual) const override {
    add(f, before_mlp, mlp, after_mlp, residual);
  }

  // residual += after(sublayer(before(residual)))
  void add(const Forward& f, const RmsNorm& before, const Sublayer& sublayer, const RmsNorm& after,
           Matrix residual) const {
    sublayer(f, before.deferred(f, residual), store_in(branch(f, residual)));
    if (!f.only_fills_caches) add_branch(f, after, residual, 1);
  }
};

// Unless rope_parameters has an entry for them, sliding-window layers have their own base and no scaling.
Rope read_gemma3_rope(const Fields& fields, int window, int head_dim) {
  if (window == 0 || fields.object("rope_parameters").value_or(fields).find("sliding_attention") != nullptr)
    return read_layer_rope(fields, window, head_dim);
  Rope rope = plain_rope(fields.positive("rope_local_base_freq", 10'000), head_dim);
  rope.max_length = read_layer_rope(fields, 0, head_dim).max_length;
  return rope;
}

}  // namespace

DecoderSpec read_gemma3(const ConfigFields& given) {
  const ConfigFields fields = given.with_defaults(R"({"max_position_embeddings": 131072, "vocab_size": 262208,
      "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "query_pre_attn_scalar": 256,
      "sliding_window": 4096, "rope_theta": 1e6, "tie_word_embeddings": true})");
  DecoderConfig c = read_decoder_config(fields);
  if (fields.text("hidden_activation").value_or("gelu_pytorch_tanh") != "gelu_pytorch_tanh")
    fields.refuse("hidden_activation", "gelu_pytorch_tanh");
  if (fields.flag("use_bidirectional_attention").value_or(false))
    fields.refuse("use_bidirectional_attention", "false");
  c.norm.offset = 1;
  c.embedding_scale = std::sqrt(static_cast<float>(c.hidden));
  if (fields.find("final_logit_softcapping") != nullptr)
    c.logit_softcap = static_cast<float>(fields.positive("final_logit_softcapping"));

  GqaConfig attention{
      .hidden = c.hidden, .heads = read_heads(fields, c), .qk_norm = c.norm, .sees_whole_images = true};
  read_attention_bias(fields, attention);
  std::vector<Gemma3Layer::Config> layers;
  for (const bool slides : read_layer_types(fields, c.num_layers, "sliding_attention",
                                            fields.count("sliding_window_pattern", 6))) {
    attention.window = slides ? fields.count("sliding_window") : 0;
    attention.rope = read_gemma3_rope(fields, attention.window, attention.heads.head_dim);
    attention.rope.scale_scores(1 / std::sqrt(fields.positive("query_pre_attn_scalar")),
                                attention.heads.head_dim);
    layers.push_back({c.norm, attention, {c.hidden, c.intermediate, kGeluGate}});
  }
  return decoder_of<Gemma3Layer>(c, layers);
}

}  // namespace forerun
