// Nemotron-H and Nemotron 3: a layer is one norm and one mixer, which is Mamba-2, attention without RoPE, an
// MLP or an MoE. MLPs and experts have a squared ReLU and no gate.
#include <map>
#include <nlohmann/json.hpp>

#include "layers/moe.h"
#include "models/registry.h"

namespace forerun {
namespace {

// An MoE whose routed experts work in a narrower latent space. The router and the shared expert do not.
class LatentMoe final : public Sublayer {
 public:
  struct Config {
    MoeConfig routed;
    MlpConfig shared;
  };

  LatentMoe(const Builder& b, const Config& c)
      : down_(b, "fc1_latent_proj", c.routed.expert.hidden, c.shared.hidden),
        routed_(b, c.routed),
        up_(b, "fc2_latent_proj", c.shared.hidden, c.routed.expert.hidden),
        shared_(b / "shared_experts", c.shared),
        sums_(b.f32("latent", c.routed.expert.hidden)),
        inputs_(b.activations("latent", c.routed.expert.hidden)) {}

  void operator()(const Forward& f, const LinearInput& in, Output out) const override {
    const Matrix latent = down_(f, in, f[sums_]);
    const Matrix input = f[inputs_].first(in.rows());
    f.enqueue(CopyRowsOp{latent, input});
    f.enqueue(ZeroOp{latent});
    routed_.add_routed(f, input, in.values, latent);
    f.enqueue(CopyRowsOp{latent, input});
    up_(f, input, out);
    shared_(f, in.values, add_to(out.to));
  }

 private:
  Linear down_;
  Moe routed_;
  Linear up_;
  Mlp shared_;
  Scratch<Matrix> sums_, inputs_;
};

template <class Mixer, class MixerConfig = typename Mixer::Config>
struct MixerLayer final : DecoderLayer {
  static constexpr bool kMixesTokens = std::is_base_of_v<Attention, Mixer>;

  struct Config {
    NormConfig norm;
    MixerConfig mixer;
  };

  RmsNorm norm;
  Mixer mixer;

  MixerLayer(const Builder& b, const Config& c) : norm(b / "norm", c.norm), mixer(b / "mixer", c.mixer) {}

  void attend(const Forward& f, Matrix residual) const override {
    if (kMixesTokens) mixer(f, norm.deferred(f, residual), add_to(residual));
  }
  void feed_forward(const Forward& f, Matrix residual) const override {
    if (!kMixesTokens) mixer(f, norm.deferred(f, residual), add_to(residual));
  }
  void store_kv(const Forward& f, Matrix residual) const override {
    if constexpr (kMixesTokens) mixer.store_kv(f, norm(f, residual));
  }
};

// The MTP drafter has an attention layer, and then an MLP or MoE layer.
struct NemotronMtpLayer final : DecoderLayer {
  std::unique_ptr<DecoderLayer> first, second;

  NemotronMtpLayer(const Builder& b, const LayerMaker& attention, const LayerMaker& mlp)
      : first(attention(b / 0)), second(mlp(b / 1)) {}

  void attend(const Forward& f, Matrix residual) const override { first->attend(f, residual); }
  void feed_forward(const Forward& f, Matrix residual) const override { second->feed_forward(f, residual); }
  void store_kv(const Forward& f, Matrix residual) const override { first->store_kv(f, residual); }
};

// A letter for each layer: M is Mamba-2, * attention, - an MLP and E an MoE.
std::string read_pattern(const Fields& fields, const char* list_key, const char* pattern_key,
                         const char* otherwise) {
  static const std::map<std::string, char> letters{{"mamba", 'M'},     {"linear_attention", 'M'},
                                                   {"attention", '*'}, {"full_attention", '*'},
                                                   {"mlp", '-'},       {"moe", 'E'}};
  const Json* list = fields.find(list_key);
  std::string pattern = list == nullptr ? fields.text(pattern_key).value_or(otherwise) : "";
  for (const Json& type : list != nullptr ? *list : Json::array()) {
    const auto letter = letters.find(type.is_string() ? type.get<std::string>() : "");
    if (letter == letters.end())
      fields.refuse(list_key, "a list with mamba, attention, mlp or moe for each layer");
    pattern += letter->second;
  }
  if (pattern.empty() || pattern.find_first_not_of("M*-E") != std::string::npos)
    fields.refuse(pattern_key, "one of M, *, - and E for each layer");
  return pattern;
}

MlpConfig squared_relu_mlp(int hidden, int intermediate) { return {hidden, intermediate, std::nullopt}; }

LayerMaker read_nemotron_moe(const Fields& fields, const DecoderConfig& c) {
  if (fields.flag("mlp_bias").value_or(false)) fields.refuse("mlp_bias", "false in a model with experts");
  const int shared = read_size(fields, "moe_shared_expert_intermediate_size", kMaxWidth);
  const int latent = read_size(fields, "moe_latent_size", c.hidden, c.hidden);
  MoeConfig moe{
      .routing = read_sigmoid_routing(fields),
      .expert = squared_relu_mlp(latent, read_size(fields, "moe_intermediate_size", 2 * kMaxExpertWidth)),
      .names = {.stacked_gate_up = "up_proj", .router_bias = "gate.e_score_correction_bias"},
      .router_inputs = c.hidden};
  if (fields.find("moe_latent_size") != nullptr)
    return maker_of<MixerLayer<LatentMoe>>({c.norm, {moe, squared_relu_mlp(c.hidden, shared)}});
  moe.shared_intermediate = shared;
  return maker_of<MixerLayer<Moe, MoeConfig>>({c.norm, moe});
}

LayerMaker read_nemotron_layer(const Fields& fields, const DecoderConfig& c, char letter) {
  if (letter == 'E') return read_nemotron_moe(fields, c);
  if (letter == 'M') {
    return maker_of<MixerLayer<Mamba2>>(
        {c.norm, read_mamba2(fields, c,
                             {"mamba_num_heads", "n_groups", "ssm_state_size", "conv_kernel", "use_conv_bias",
                              "use_bias"},
                             read_size(fields, "mamba_head_dim", kMaxDeltaValueDim))});
  }
  if (letter == '-') {
    MlpConfig mlp = squared_relu_mlp(c.hidden, c.intermediate);
    mlp.bias = fields.flag("mlp_bias").value_or(false);
    return maker_of<MixerLayer<Mlp, MlpConfig>>({c.norm, mlp});
  }
  GqaConfig attention{.hidden = c.hidden, .heads = read_heads(fields, c)};
  attention.rope = {.frequencies = std::vector<float>(attention.heads.head_dim / 2),
                    .max_length = c.max_length};
  return maker_of<MixerLayer<GqaAttention>>({c.norm, attention});
}

}  // namespace

DecoderSpec read_nemotron_h(const ConfigFields& given) {
  const std::string pattern = read_pattern(given, "layers_block_type", "hybrid_override_pattern", "");
  Json config = given.json();
  config["num_hidden_layers"] = pattern.size();
  const ConfigFields fields =
      ConfigFields(config, given.source())
          .with_alias("rms_norm_eps", "layer_norm_epsilon")
          .with_defaults(
              R"({"max_position_embeddings": 4096, "rms_norm_eps": 1e-5, "head_dim": 128, "num_key_value_heads": 8,
      "mamba_num_heads": 128, "mamba_head_dim": 64, "n_groups": 8, "ssm_state_size": 128, "n_group": 1, "topk_group": 1})");
  if (fields.text("mlp_hidden_act").value_or("relu2") != "relu2") fields.refuse("mlp_hidden_act", "relu2");
  if (fields.text("mamba_hidden_act").value_or("silu") != "silu") fields.refuse("mamba_hidden_act", "silu");
  if (fields.flag("attention_bias").value_or(false))
    fields.refuse("attention_bias", "false for this architecture");
  const DecoderConfig c = read_decoder_config(fields);
  std::vector<LayerMaker> layers;
  for (const char letter : pattern) layers.push_back(read_nemotron_layer(fields, c, letter));
  DecoderSpec spec = decoder_of(c, layers);
  if (const std::string mtp =
          read_pattern(fields, "mtp_layers_block_type", "mtp_hybrid_override_pattern", "*E");
      c.announces_mtp && (mtp == "*E" || mtp == "*-")) {
    spec.make_mtp_layer = [attention = read_nemotron_layer(fields, c, '*'),
                           mlp = read_nemotron_layer(fields, c, mtp[1])](const Builder& b, bool) {
      return std::make_unique<NemotronMtpLayer>(b, attention, mlp);
    };
  }
  return spec;
}

}  // namespace forerun
