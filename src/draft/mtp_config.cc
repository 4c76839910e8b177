#include "draft/mtp_config.h"

#include <nlohmann/json.hpp>

#include "base/fail.h"
#include "draft/drafter_config.h"
#include "models/model.h"
#include "models/registry.h"

namespace forerun {
namespace {

bool has_same_shards(const ModelInfo& a, const ModelInfo& b) {
  return a.experts > 0 && a.experts == b.experts && !a.attention.empty() && !b.attention.empty() &&
         a.attention[0].heads == b.attention[0].heads;
}

// The drafter has a layer of the family `own`, whose tensors' names begin with `prefix` + `layer`.
EagleConfig mtp_of(const DecoderSpec& own, const DecoderSpec& target, const Tensors& tensors,
                   const std::string& prefix, const std::string& layer, MtpNames names) {
  if (names.state_projection.empty() != (own.config.streams == 1))
    fail(
        "the MTP layer under {}{} is of another family than the model; fetch the weights again, or use "
        "another drafter",
        prefix, layer);
  const bool is_moe = !tensors.has(prefix + layer + "mlp.up_proj.weight");
  EagleConfig config{
      .version = 1,
      .shape = {own.config},
      .first_layer = layer,
      .aux_layers = {target.config.num_layers},
      .fuses_aux = false,
      .norm_output = own.config.streams == 1,
      .mtp = MtpConfig{
          std::move(names), [make = own.make_mtp_layer, is_moe](const Builder& b) { return make(b, is_moe); },
          is_moe && has_same_shards(own.info(), target.info()), &own == &target, own.make_output_connection}};
  config.shape.num_layers = 1;
  return config;
}

MtpNames mimo_names(const std::string& layer) {
  return {layer + "token_layernorm", layer + "hidden_layernorm", layer + "input_proj",
          layer + "final_layernorm"};
}

}  // namespace

std::optional<OwnMtp> find_own_mtp(const DecoderSpec& target, const Tensors& tensors) {
  if (!target.make_mtp_layer) return std::nullopt;
  const auto found = [&](const std::string& prefix, const std::string& layer, MtpNames names) {
    return OwnMtp{prefix, mtp_of(target, target, tensors, prefix, layer, std::move(names))};
  };
  if (const std::string deepseek = fmt::format("model.layers.{}.", target.config.num_layers);
      tensors.has_any(deepseek))
    return found(deepseek, "", {"enorm", "hnorm", "eh_proj", "shared_head.norm", "shared_head.head"});
  if (tensors.has("mtp.0.h_proj.weight"))  // DeepSeek-V4
    return found("mtp.0.", "", {"enorm", "hnorm", "e_proj", "norm", "head", "h_proj"});
  if (tensors.has("mtp.layers.0.eh_proj.weight"))  // Nemotron
    return found("mtp.layers.", "", {"0.enorm", "0.hnorm", "0.eh_proj", "1.final_layernorm"});
  if (tensors.has("mtp.fc_hidden.weight")) {  // Qwen4
    OwnMtp own =
        found(kMtpPrefix, "layers.0.",
              {"pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc_embedding", "", "lm_head", "fc_hidden"});
    if (own.config.mtp) own.config.mtp->norms_all_streams = true;
    return own;
  }
  if (tensors.has_any(kMtpPrefix))
    return found(kMtpPrefix, "layers.0.", {"pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm"});
  const std::string mimo = std::string(kMimoMtpPrefix) + "0.";
  if (!tensors.has_any(mimo)) return std::nullopt;
  OwnMtp own = found(mimo, "", mimo_names(""));
  own.config.state_first = true;
  return own;
}

EagleConfig read_mtp_config(const Json& config, const std::string& source, const Tensors& tensors,
                            const DecoderSpec& target) {
  Json layers = layer_config_of(config);
  for (const char* key : {"architectures", "quantization_config"}) layers.erase(key);
  layers.emplace("model_type", "qwen2");
  const DecoderSpec own = read_decoder_spec(layers, source);
  if (!own.make_mtp_layer)
    fail("{}: MTP layers of the type {} are not supported; use another drafter", source,
         quote(layers["model_type"]));
  return mtp_of(own, target, tensors, "", "mtp_layers.0.", mimo_names("mtp_layers.0."));
}

}  // namespace forerun
