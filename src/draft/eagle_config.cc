#include "draft/eagle_config.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/fail.h"
#include "draft/drafter_config.h"

namespace forerun {
namespace {

// In `speculators`, id k means the input of the target's layer k. Other trainers mean its output. A list
// whose last id equals the number of layers can only be of the first kind.
std::vector<int> read_aux_layers(const Fields& top, int layers, const Notify& notify) {
  const bool speculators = top.find("transformer_layer_config") != nullptr;
  const Fields fields = top.object("eagle_config").value_or(top);
  const char* key =
      fields.find("target_layer_ids") != nullptr ? "target_layer_ids" : "eagle_aux_hidden_state_layer_ids";
  const Json* listed = fields.find(key);
  std::vector<int> aux_layers;
  if (listed == nullptr) {
    aux_layers = {2, layers / 2, layers - 3};
    if (layers < 3) fields.refuse(key, "a list, since the target has fewer than 3 layers");
    notify(fmt::format("the drafter names no layers to read, so it gets the hidden states after {} layers",
                       fmt::join(aux_layers, ", ")));
    return aux_layers;
  }
  for (const Json& entry : *listed) aux_layers.push_back(as_integer(entry).value_or(-2));
  const bool are_outputs = !speculators && !aux_layers.empty() && std::ranges::max(aux_layers) < layers;
  if (aux_layers.empty() || std::ranges::min(aux_layers) < (are_outputs ? -1 : 0) ||
      std::ranges::max(aux_layers) > layers) {
    fields.refuse(key, fmt::format("a list of numbers from 0 to {}, the target's layers", layers));
  }
  if (are_outputs) {
    for (int& layer : aux_layers) ++layer;
    notify(fmt::format("the drafter's {} are taken as layers' outputs: the hidden states after {} layers",
                       key, fmt::join(aux_layers, ", ")));
  }
  return aux_layers;
}

}  // namespace

bool is_eagle(const Tensors& tensors) {
  return tensors.has("fc.weight") || tensors.has("midlayer.hidden_norm.weight") ||
         tensors.has("layers.0.hidden_norm.weight");
}

EagleConfig read_eagle_config(const Json& config, const std::string& source, const Tensors& tensors,
                              const DecoderConfig& target, const Notify& notify) {
  const Fields top(config, source + ": ");
  check_drafter_config(top, tensors, target);
  const std::string type = top.text("speculators_model_type").value_or("eagle3");
  if (type != "eagle3" && type != "peagle")
    top.refuse("speculators_model_type", "eagle3, peagle, mtp, dflash, dflash2 or dspark");

  EagleConfig eagle;
  eagle.first_layer = tensors.has("midlayer.self_attn.q_proj.weight") ? "midlayer." : "layers.0.";
  eagle.version = tensors.has(eagle.first_layer + "hidden_norm.weight") ? 3 : 1;
  // Flat configs may have the target's model_type, whatever their own layers are.
  const std::optional<Fields> nested = top.object("transformer_layer_config");
  const Json* classes = top.find("architectures");
  const bool head_norms = tensors.has(eagle.first_layer + "self_attn.q_norm.weight") ||
                          (nested && nested->text("model_type") == "qwen3") ||
                          (classes != nullptr && *classes == Json::array({"Qwen3Eagle3Model"}));
  eagle.shape = read_drafter_shape(layer_config_of(config), source, head_norms, notify);
  eagle.has_bias = eagle.version == 1 && top.flag("bias").value_or(tensors.has("fc.bias"));

  const int layers = target.num_layers;
  eagle.fuses_aux = eagle.version == 3 &&
                    top.object("eagle_config").value_or(top).flag("use_aux_hidden_state").value_or(true);
  eagle.aux_layers = eagle.fuses_aux ? read_aux_layers(top, layers, notify) : std::vector{layers};
  DefaultedFlags defaults;
  eagle.fc_norm = defaults.flag(top, "fc_norm", false);
  eagle.norm_before_fc = defaults.flag(top, "norm_before_fc", false);
  eagle.norm_before_residual = defaults.flag(top, "norm_before_residual", false);
  eagle.norm_output = defaults.flag(top, "norm_output", false);
  if (eagle.version == 3) defaults.report(top, notify);
  if (eagle.fc_norm && eagle.norm_before_fc) top.refuse("norm_before_fc", "false where fc_norm is true");
  if (type == "peagle") {
    eagle.mask_token = top.integer("mask_token_id").value_or(-1);
    if (eagle.mask_token < 0 || eagle.mask_token >= target.vocabulary)
      top.refuse("mask_token_id", "one of the model's token ids");
    if (!eagle.fuses_aux)
      top.refuse("speculators_model_type", "eagle3 for a drafter without auxiliary hidden states");
    if (!tensors.has("embed_tokens.weight"))
      fail("{}: the weights lack embed_tokens.weight, which P-EAGLE trains; fetch them again", source);
  }
  note_borrowed_tables(top, tensors, notify);
  return eagle;
}

}  // namespace forerun
