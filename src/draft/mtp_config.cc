#include "draft/mtp_config.h"

#include <nlohmann/json.hpp>
#include <utility>

#include "base/fail.h"
#include "draft/drafter_config.h"

namespace forerun {
namespace {

EagleConfig mtp_of(ModelConfig shape, const ModelConfig& target, MtpNames names, const std::string& layer) {
  shape.layers.erase(shape.layers.begin(), shape.layers.end() - 1);
  shape.layers[0].is_recurrent = shape.layers[0].expires = false;
  for (std::string* name : {&names.token_norm, &names.state_norm, &names.projection, &names.final_norm})
    name->insert(0, layer);
  return {.version = 1,
          .shape = std::move(shape),
          .first_layer = layer,
          .taps = {static_cast<int>(target.layers.size())},
          .fuses_taps = false,
          .norm_output = true,
          .mtp = std::move(names)};
}

MtpNames mimo_names() { return {"token_layernorm", "hidden_layernorm", "input_proj", "final_layernorm"}; }

}  // namespace

std::optional<OwnMtp> find_own_mtp(const ModelConfig& target, const Tensors& tensors) {
  const std::string deepseek = fmt::format("model.layers.{}.", target.layers.size());
  if (tensors.has_any(deepseek)) {
    OwnMtp own{deepseek, mtp_of(target, target,
                                {"enorm", "hnorm", "eh_proj", "shared_head.norm", "shared_head.head"}, "")};
    own.config.shape.layers[0].has_experts =
        target.experts.routing.experts > 0 && !tensors.has(deepseek + "mlp.up_proj.weight");
    return own;
  }
  if (tensors.has_any(kQwenMtpPrefix)) {
    OwnMtp own{kQwenMtpPrefix,
               mtp_of(target, target, {"pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm"}, "")};
    own.config.first_layer = "layers.0.";
    return own;
  }
  const std::string mimo = std::string(kMimoMtpPrefix) + "0.";
  if (!tensors.has_any(mimo)) return std::nullopt;
  OwnMtp own{mimo, mtp_of(target, target, mimo_names(), "")};
  own.config.state_first = true;
  return own;
}

EagleConfig read_mtp_config(const Json& config, const std::string& source, const ModelConfig& target) {
  Json layers = layer_config_of(config);
  for (const char* key : {"architectures", "quantization_config"}) layers.erase(key);
  layers.emplace("model_type", "qwen2");
  return mtp_of(read_model_config(layers, source), target, mimo_names(), "mtp_layers.0.");
}

}  // namespace forerun
