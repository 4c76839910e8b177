#include "models/vision/vision_spec.h"

#include <algorithm>
#include <array>
#include <map>
#include <nlohmann/json.hpp>

#include "base/fail.h"

namespace forerun {
namespace {

const std::map<std::string_view, VisionSpec (*)(const VisionSettings&)> kReaders{
    {"idefics3", read_smolvlm_vision},      {"qwen3_vl", read_qwen3_vl_vision},
    {"qwen3_vl_moe", read_qwen3_vl_vision}, {"qwen3_5", read_qwen3_5_vision},
    {"qwen3_5_moe", read_qwen3_5_vision},   {"gemma3", read_gemma3_vision},
    {"gemma4", read_gemma4_vision},         {"gemma4_unified", read_gemma4_unified_vision},
    {"mistral3", read_mistral3_vision}};

std::array<double, 3> read_channels(const Fields& fields, const char* key) {
  const Json* given = fields.find(key);
  if (given == nullptr) return {0.5, 0.5, 0.5};
  const Json list = given->is_number() ? Json{*given, *given, *given} : *given;
  if (!list.is_array() || list.size() != 3 || !std::ranges::all_of(list, &Json::is_number))
    fields.refuse(key, "a number, or a list of three");
  return list.get<std::array<double, 3>>();
}

void read_normalisation(const Fields& fields, PatchFormat& patch) {
  const double scale =
      fields.flag("do_rescale").value_or(true) ? fields.number("rescale_factor").value_or(1 / 255.0) : 1;
  const bool normalises = fields.flag("do_normalize").value_or(true);
  const auto means = normalises ? read_channels(fields, "image_mean") : std::array{0.0, 0.0, 0.0};
  const auto deviations = normalises ? read_channels(fields, "image_std") : std::array{1.0, 1.0, 1.0};
  for (int channel = 0; channel < 3; ++channel) {
    if (deviations[channel] <= 0) fields.refuse("image_std", "positive");
    patch.gain[channel] = static_cast<float>(scale / deviations[channel]);
    patch.offset[channel] = static_cast<float>(-means[channel] / deviations[channel]);
  }
}

}  // namespace

bool has_tower(std::string_view model_type) { return kReaders.contains(model_type); }

VisionSpec read_vision_spec(const VisionFiles& files, const DecoderConfig& text,
                            std::optional<int> max_tokens) {
  constexpr std::int64_t kMaxTilePixels = 1 << 26;  // four times Qwen's, and no size overflows
  constexpr int kMaxTilePatches = 1 << 18;
  const std::optional<Fields> vision = files.config.object("vision_config");
  if (!vision) files.config.refuse("vision_config", "an object");
  VisionSpec spec = kReaders.at(files.config.required_text("model_type"))(
      {files, {vision->json(), files.config.source() + ": vision_config"}, text, max_tokens});
  const TowerConfig& tower = spec.tower;
  const std::int64_t patches = std::int64_t{tower.max_rows} * tower.merge * tower.merge;
  if (patches > kMaxTilePatches || patches * tower.patch.edge * tower.patch.edge > kMaxTilePixels) {
    fail("{} allows pictures of {} patches, which is too many; lower --image-max-tokens",
         files.processor.source(), patches);
  }
  return spec;
}

VisionSpec read_common_vision(const Fields& processor, const Fields& vision, const DecoderConfig& text,
                              const char* width_key) {
  const int filter = processor.integer("resample").value_or(3);
  if (filter < 1 || filter > 3) processor.refuse("resample", "1, 2 or 3");
  if (!processor.flag("do_resize").value_or(true)) processor.refuse("do_resize", "true");
  for (const char* key : {"num_channels", "in_channels"}) {
    if (vision.count(key, 3) != 3) vision.refuse(key, "3");
  }
  VisionSpec spec{.tower = {.patch = {.edge = read_size(vision, "patch_size", 64)},
                            .hidden = read_size(vision, width_key, kMaxHidden / 4),
                            .text_hidden = text.hidden},
                  .filter = static_cast<Filter>(filter)};
  read_normalisation(processor, spec.tower.patch);
  return spec;
}

Heads read_tower_heads(const Fields& vision, const char* key, int hidden) {
  const int heads = read_size(vision, key, kMaxHeads);
  if (hidden % (4 * heads) != 0) vision.refuse(key, "a divisor of a quarter of hidden_size");
  return {heads, heads, hidden / heads};
}

ActivationOp::Function read_tower_activation(const Fields& fields, const char* key) {
  const std::string name = fields.required_text(key);
  if (name == "silu") return ActivationOp::Function::kSilu;
  if (name == "gelu") return ActivationOp::Function::kGelu;
  if (name != "gelu_pytorch_tanh") fields.refuse(key, "silu, gelu or gelu_pytorch_tanh");
  return ActivationOp::Function::kTanhGelu;
}

double read_rope_base(const Fields& vision, double usual) {
  return rope_fields(vision, "").positive("rope_theta", vision.positive("rope_theta", usual));
}

std::vector<float> axial_frequencies(double base, int head_dim) {
  const std::vector<float> one = plain_rope(base, head_dim / 2).frequencies;
  std::vector<float> both = one;
  both.insert(both.end(), one.begin(), one.end());
  return both;
}

}  // namespace forerun
