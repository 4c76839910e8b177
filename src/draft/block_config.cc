#include "draft/block_config.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "base/ascii.h"
#include "base/fail.h"
#include "draft/drafter_config.h"

namespace forerun {
namespace {

constexpr int kMaxRank = 4096;

// `speculators` saves the class names of other dialects too, so its own key takes precedence.
std::string method_of(const Json& config) {
  const Fields top(config, "");
  const Json* named = top.find("speculators_model_type");
  if (named == nullptr) named = top.find("architectures");
  return named != nullptr ? in_lower_case(named->dump()) : "";
}

bool mentions(const std::string& text, const char* word) { return text.find(word) != std::string::npos; }

// Some trainers copy partial_rotary_factor from the target, and rotate the whole head all the same.
LlamaConfig read_shape(const Json& config, const std::string& source, const Notify& notify) {
  Json layers = layer_config_of(config);
  layers.erase("partial_rotary_factor");
  if (const auto rope = layers.find("rope_parameters"); rope != layers.end() && rope->is_object())
    rope->erase("partial_rotary_factor");
  LlamaConfig shape = read_drafter_shape(layers, source, true, notify);
  for (LlamaLayerConfig& layer : shape.layers) layer.attention.window += layer.attention.window > 0 ? 1 : 0;
  return shape;
}

// In `speculators`, id k means the input of the target's layer k. Other trainers mean its output. If
// the list is absent, `own_layers` ids are spread evenly.
std::vector<int> read_aux_layers(const Fields& fields, const std::string& key, int own_layers, int layers,
                                 const Notify& notify) {
  if (fields.count("num_target_layers", layers) != layers)
    fields.refuse("num_target_layers",
                  fmt::format("{}, the model's; use a drafter that was made for it", layers));
  const bool speculators = key == "aux_hidden_state_layer_ids";
  const int offset = speculators ? 0 : 1;
  std::vector<int> aux_layers;
  if (const Json* listed = fields.find(key)) {
    for (const Json& entry : *listed)
      aux_layers.push_back(std::min(as_integer(entry).value_or(-2), layers + 1) + offset);
  } else if (!speculators && layers >= 4 && own_layers > 0) {
    for (int i = 0; i < own_layers; ++i)
      aux_layers.push_back(1 + (own_layers == 1 ? layers / 2
                                                : static_cast<int>(std::nearbyint(
                                                      1 + i * (layers - 4.0) / (own_layers - 1)))));
    notify(fmt::format("the drafter names no layers to read, so it gets the hidden states after {} layers",
                       fmt::join(aux_layers, ", ")));
  }
  if (aux_layers.empty() || std::ranges::min(aux_layers) < 0 || std::ranges::max(aux_layers) > layers)
    fields.refuse(key, fmt::format("a list of numbers from {} to {}, for the target's layers", -offset,
                                   layers - offset));
  return aux_layers;
}

int read_in_range(const Fields& fields, const char* key, int least, int most,
                  std::optional<int> otherwise = {}) {
  const int value = fields.integer(key).value_or(otherwise.value_or(least - 1));
  if (value < least || value > most) fields.refuse(key, fmt::format("a number from {} to {}", least, most));
  return value;
}

void read_dflash2(const Fields& fields, BlockConfig& block) {
  block.markov = Markov::kSelector;
  block.rank = read_in_range(fields, "selector_rank", 1, kMaxRank, 256);
  block.candidates = fields.count("selector_top_k", 16);
  block.conv_taps = read_in_range(fields, "conv_kernel_size", 1, kMaxNodes, 2);
  block.conv_group = fields.count("conv_group_size", 16);
  if (block.shape.hidden % block.conv_group != 0)
    fields.refuse("conv_group_size", "a divisor of hidden_size");
}

void read_dspark(const Fields& fields, const Tensors& tensors, BlockConfig& block) {
  block.rank = read_in_range(fields, "markov_rank", 0, kMaxRank,
                             has_tensor(tensors, "markov_head.markov_w1.weight") ? 256 : 0);
  const std::string type = fields.text("markov_head_type").value_or("vanilla");
  if (type != "vanilla" && type != "gated" && type != "rnn")
    fields.refuse("markov_head_type", "vanilla, gated or rnn");
  if (block.rank > 0)
    block.markov = type == "vanilla" ? Markov::kVanilla : type == "gated" ? Markov::kGated : Markov::kRnn;
  block.has_confidence =
      fields.flag("enable_confidence_head").value_or(has_tensor(tensors, "confidence_head.proj.weight"));
  block.confidence_sees_markov = block.rank > 0 && fields.flag("confidence_head_with_markov").value_or(true);
}

}  // namespace

void refuse_foreign_block_drafter(const Json& config, const std::string& source) {
  const Json* type = Fields(layer_config_of(config), "").find("model_type");
  const std::string names = method_of(config) + (type != nullptr ? type->dump() : "");
  if (mentions(names, "gemma4") &&
      (mentions(names, "dspark") || mentions(names, "dflash") || config.contains("dflash_config")))
    fail(
        "{}: Gemma 4 drafters are not supported, since their layers are not of Qwen3's kind; use another "
        "drafter, "
        "or --draft self",
        source);
}

bool has_own_dspark(const Tensors& tensors) { return tensors.has("mtp.0.main_proj.weight"); }

BlockConfig read_own_dspark_config(const Json& config, const std::string& source, const Tensors& tensors,
                                   const DecoderConfig& target) {
  const ConfigFields fields(config, source);
  const DeepSeekV4Config model = read_deepseek_v4_config(fields);
  if (model.hidden != target.hidden)
    fields.refuse("hidden_size",
                  fmt::format("{}, the model's; use a drafter that was made for it", target.hidden));
  BlockConfig block{.shape = {model}, .v4_layer = model.drafter_layer};
  int& stages = block.shape.num_layers = 1;
  while (tensors.has(fmt::format("mtp.{}.attn_norm.weight", stages))) ++stages;
  block.v4_layer->attention.kv.window += 1;
  block.v4_layer->attention.kv.rounds_to_fp8 = true;
  block.causal.assign(stages, false);
  block.aux_layers = read_aux_layers(fields, "dspark_target_layer_ids", 0, target.num_layers, {});
  block.mask_token = read_in_range(fields, "dspark_noise_token_id", 0, target.vocabulary - 1);
  block.size = read_in_range(fields, "dspark_block_size", 1, kMaxNodes);
  block.shifted = true;
  block.rank = read_in_range(fields, "dspark_markov_rank", 0, kMaxRank, 256);
  if (block.rank > 0) block.markov = Markov::kVanilla;
  block.has_confidence = tensors.has(fmt::format("mtp.{}.confidence_head.proj.weight", stages - 1));
  block.confidence_sees_markov = block.rank > 0;
  return block;
}

bool is_block_drafter(const Json& config, const Tensors& tensors) {
  const std::string method = method_of(config);
  if (mentions(method, "dflash") || mentions(method, "dspark")) return true;
  return !config.contains("speculators_model_type") && has_tensor(tensors, "hidden_norm.weight");
}

BlockConfig read_block_config(const Json& config, const std::string& source, const Tensors& tensors,
                              const DecoderConfig& target, const Notify& notify) {
  // The dialects put the same keys at different levels.
  Json merged = config;
  if (Fields(config, source + ": ").object("dflash_config")) merged.update(config["dflash_config"]);
  const Fields fields(merged, source + ": ");
  check_drafter_config(fields, tensors, target);
  for (const char* key : {"final_logit_softcapping", "attn_logit_softcapping"}) {
    if (fields.find(key) != nullptr) fields.refuse(key, "absent, since it is not supported");
  }
  const std::string method = method_of(config);
  const bool speculators = config.contains("speculators_model_type");
  const bool dflash2 = mentions(method, "dflash2") || fields.find("selector_rank") != nullptr;

  BlockConfig block{.shape = read_shape(config, source, notify), .moving_edge = !speculators};
  DefaultedFlags defaults;
  const auto either = [&](const char* key, const char* other) {
    return fields.flag(key) ? fields.flag(key) : fields.flag(other);
  };
  block.interleaved_rope =
      !defaults.flag(either("rope_is_neox_style", "is_neox_style"), "rope_is_neox_style", true);
  block.aux_layers = read_aux_layers(fields, speculators ? "aux_hidden_state_layer_ids" : "target_layer_ids",
                                     static_cast<int>(block.shape.layers.size()), target.num_layers, notify);
  block.mask_token = read_in_range(fields, "mask_token_id", 0, target.vocabulary - 1);
  block.shifted = defaults.flag(fields, "sample_from_anchor", mentions(method, "dspark"));
  block.size = read_in_range(fields, "block_size", block.shifted ? 1 : 2, kMaxNodes);
  const bool sliding_causal = !fields.flag("sliding_window_non_causal").value_or(speculators && dflash2);
  const std::optional<bool> causal = either("is_causal", "causal");
  for (const LlamaLayerConfig& layer : block.shape.layers)
    block.causal.push_back(causal.value_or(layer.attention.window > 0 && sliding_causal));
  if (!causal)
    defaults.record("is_causal", std::ranges::count(block.causal, true) > 0 ? "in sliding layers" : "false");
  if (has_tensor(tensors, "layers.0.self_attn.wkv.weight"))
    fail(
        "{}: latent attention is supported only in DeepSeek-V4's own DSpark; use that, or a drafter with "
        "Qwen3's layers",
        source);
  dflash2 ? read_dflash2(fields, block) : read_dspark(fields, tensors, block);
  if (block.markov == Markov::kVanilla && fields.find("markov_head_type") == nullptr)
    defaults.record("markov_head_type", "vanilla");
  defaults.report(fields, notify);
  note_borrowed_tables(fields, tensors, notify);
  return block;
}

}  // namespace forerun
