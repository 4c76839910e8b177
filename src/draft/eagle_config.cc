#include "draft/eagle_config.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/fail.h"
#include "io/fields.h"

namespace forerun {
namespace {

constexpr int kNewestFormat = 1;

// Drafters' layers are Llama's or Qwen3's whatever their configs call them, and any of them may slide.
ModelConfig read_shape(const Json& layer_config, const std::string& source, bool head_norms) {
  Json plain = layer_config;
  for (const char* key : {"architectures", "layer_types", "use_sliding_window", "quantization_config"})
    plain.erase(key);
  plain["model_type"] = head_norms ? "qwen3" : "llama";
  ModelConfig shape = read_model_config(plain, source);

  const Fields fields(layer_config, source + ": ");
  const Json* types = fields.find("layer_types");
  for (std::size_t i = 0;
       types != nullptr && types->is_array() && i < std::min(types->size(), shape.layers.size()); ++i) {
    if ((*types)[i] == "sliding_attention") shape.layers[i].window = fields.count("sliding_window");
  }
  return shape;
}

// `speculators` numbers the streams by the layers before them, and other trainers by the layer that wrote
// them, which is one less. A list that reaches the number of layers can only mean the first.
std::vector<int> read_taps(const Fields& top, int layers, const Notify& notify) {
  const bool speculators = top.find("transformer_layer_config") != nullptr;
  const Fields fields = top.object("eagle_config").value_or(top);
  const char* key =
      fields.find("target_layer_ids") != nullptr ? "target_layer_ids" : "eagle_aux_hidden_state_layer_ids";
  const Json* listed = fields.find(key);
  std::vector<int> taps;
  if (listed == nullptr) {
    taps = {2, layers / 2, layers - 3};
    if (layers < 3) fields.refuse(key, "a list, since the target has fewer than 3 layers");
    notify(fmt::format("the drafter names no layers to read, so it gets the streams after {} layers",
                       fmt::join(taps, ", ")));
    return taps;
  }
  for (const Json& entry : *listed) taps.push_back(as_integer(entry).value_or(-1));
  if (taps.empty() || std::ranges::min(taps) < 0 || std::ranges::max(taps) > layers) {
    fields.refuse(key, fmt::format("a list of numbers from 0 to {}, the target's layers", layers));
  }
  if (!speculators && std::ranges::max(taps) < layers) {
    for (int& tap : taps) ++tap;
    notify(fmt::format("the drafter's {} are taken as layers' outputs: the streams after {} layers", key,
                       fmt::join(taps, ", ")));
  }
  return taps;
}

}  // namespace

EagleConfig read_eagle_config(const Json& config, const std::string& source, const Tensors& tensors,
                              const ModelConfig& target, const Notify& notify) {
  const Fields top(config, source + ": ");
  if (const auto own = top.object("forerun"); own && own->count("format") > kNewestFormat) {
    own->refuse("format", fmt::format("at most {}; update Forerun", kNewestFormat));
  }
  const std::string type = top.text("speculators_model_type").value_or("eagle3");
  if (type != "eagle3" && type != "peagle") top.refuse("speculators_model_type", "eagle3 or peagle");

  EagleConfig eagle;
  eagle.first_layer = tensors.has("midlayer.self_attn.q_proj.weight") ? "midlayer." : "layers.0.";
  eagle.version = tensors.has(eagle.first_layer + "hidden_norm.weight") ? 3 : 1;
  if (eagle.version == 1 && !tensors.has("fc.weight")) {
    fail(
        "{}: the weights are not an EAGLE drafter's, which have fc.weight or a layer with hidden_norm; name "
        "one that is",
        source);
  }
  const Json& layer_config =
      top.object("transformer_layer_config") ? config["transformer_layer_config"] : config;
  eagle.shape = read_shape(layer_config, source, tensors.has(eagle.first_layer + "self_attn.q_norm.weight"));
  if (top.count("target_hidden_size", target.hidden) != target.hidden) {
    top.refuse("target_hidden_size",
               fmt::format("{}, the model's; use a drafter that was made for it", target.hidden));
  }

  const auto layers = static_cast<int>(target.layers.size());
  eagle.fuses_taps = eagle.version == 3 &&
                     top.object("eagle_config").value_or(top).flag("use_aux_hidden_state").value_or(true);
  eagle.taps = eagle.fuses_taps ? read_taps(top, layers, notify) : std::vector{layers};
  eagle.norm_each_tap = top.flag("fc_norm").value_or(false);
  eagle.norm_all_taps = top.flag("norm_before_fc").value_or(false);
  eagle.norm_before_residual = top.flag("norm_before_residual").value_or(false);
  eagle.norm_output = top.flag("norm_output").value_or(false);
  if (eagle.norm_each_tap && eagle.norm_all_taps) top.refuse("norm_before_fc", "false where fc_norm is true");
  if (type == "peagle") {
    eagle.mask_token = top.integer("mask_token_id").value_or(-1);
    if (eagle.mask_token < 0 || eagle.mask_token >= target.vocabulary)
      top.refuse("mask_token_id", "one of the model's token ids");
    if (!eagle.fuses_taps) top.refuse("speculators_model_type", "eagle3 for a drafter without taps");
  }
  if (Fields(layer_config, "").find("rope_theta") == nullptr &&
      Fields(layer_config, "").find("rope_parameters") == nullptr) {
    notify("the drafter names no RoPE base, so it gets 10000");
  }
  for (const char* name : {"embed_tokens.weight", "lm_head.weight"}) {
    if (!tensors.has(name) && top.find("forerun") == nullptr)
      notify(fmt::format("the drafter has no {}, so it takes the model's", name));
  }
  return eagle;
}

}  // namespace forerun
