#include "checkpoint/tensor_names.h"

#include <array>
#include <string_view>
#include <utility>

namespace forerun {
namespace {

// A stored prefix and its replacement. The replacements apply one after the other.
constexpr auto kPrefixes = std::to_array<std::pair<std::string_view, std::string_view>>({
    {"language_model.", ""},
    {"model.language_model.", "model."},
    {"model.text_model.", "model."},  // SmolVLM
    {"visual.", "model.visual."},
    {"vision_tower.", "model.vision_tower."},
    {"model.vision_tower.vision_model.", "model.vision_tower."},  // Gemma 3
    {"multi_modal_projector.", "model.multi_modal_projector."},
    {"model.vision_embedder.", "model.embed_vision."},  // Gemma 4 unified
    {"model.embed_vision.multimodal_embedder.", "model.embed_vision."},
    {"backbone.", "model."},  // Nemotron-H
    {"model.embeddings.", "model.embed_tokens."},
    {"model.embedding.", "model.embed_tokens."},
    {"model.norm_f.", "model.norm."},
    {"model.embedding_norm.", "model.norm."},  // LFM2
    {"embed.", "model.embed_tokens."},         // DeepSeek-V4
    {"head.", "lm_head."},
    {"model.hc_head.hc_", "model.hc_head_"},
});

// DeepSeek-V4's published names lack "model.". This is not part of canonical_name(), because drafters have
// such names too, and must keep them.
std::string with_model_prefix(const std::string& name) {
  const bool lacks = name.starts_with("layers.") || name.starts_with("norm.") || name.starts_with("hc_head_");
  return lacks ? "model." + name : name;
}

}  // namespace

std::string canonical_name(const std::string& name) {
  std::string result = name;
  for (const auto& [stored, usual] : kPrefixes) {
    if (result.starts_with(stored)) result.replace(0, stored.size(), usual);
  }
  // As transformers saves DeepSeek-V4.
  if (result.ends_with(".attn.norm.weight")) result.insert(result.rfind("norm."), "kv_");
  return result;
}

void use_canonical_names(Checkpoint& checkpoint) {
  if (checkpoint.find("hc_head_fn") != nullptr) checkpoint.rename(with_model_prefix);
  checkpoint.rename(canonical_name);
}

void use_pooling_names(Checkpoint& checkpoint) {
  checkpoint.rename([](const std::string& stored) {
    std::string name =
        canonical_name(stored.starts_with("embed_tokens.") ? "model." + stored : with_model_prefix(stored));
    if (name.starts_with("bert.")) name.erase(0, name.find('.') + 1);
    // The first BERTs have TensorFlow's names.
    if (name.ends_with("LayerNorm.gamma")) name.replace(name.rfind('.'), name.size(), ".weight");
    if (name.ends_with("LayerNorm.beta")) name.replace(name.rfind('.'), name.size(), ".bias");
    return name;
  });
}

}  // namespace forerun
