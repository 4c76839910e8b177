#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "image/resize.h"
#include "models/config_fields.h"
#include "models/vision/tower.h"

// What a model family gives the engine for images: its tower, and how a picture becomes tiles and tokens.
namespace forerun {

// A picture in a prompt: texts[0], the first tile's placeholders, texts[1], and so on.
struct ImageLayout {
  std::vector<PictureSize> tiles;
  std::vector<std::string> texts;  // one more than there are tiles
};

// The special tokens of images, as they are spelled.
struct ImageTokens {
  std::string marker;                // a prompt has one for each image
  std::string placeholder = marker;  // stands for one row of the tower
  std::string line_break;            // if set, it goes between the lines of a tile's placeholders
  std::vector<std::string> others;   // in ImageLayout::texts
  std::string margin;                // text on both sides of a marker, which may merge with its neighbours
};

struct VisionSpec {
  TowerConfig tower;
  ImageTokens tokens;
  Filter filter = Filter::kBicubic;
  // Throws Error for a shape that the family cannot read.
  std::function<ImageLayout(PictureSize picture)> lay_out;
  // Empty if a picture is simply resized to its one tile.
  std::function<std::vector<Picture>(const Picture& picture)> cut;
};

struct VisionFiles {
  ConfigFields config;     // config.json, with its vision_config and text_config
  ConfigFields processor;  // the image processor's settings
};

// What a family's reader gets.
struct VisionSettings : VisionFiles {
  ConfigFields vision;  // the vision_config
  const DecoderConfig& text;
  std::optional<int> max_tokens;  // --image-max-tokens
};

// Whether Forerun has a tower for this `model_type` of a config.json.
bool has_tower(std::string_view model_type);
VisionSpec read_vision_spec(const VisionFiles& files, const DecoderConfig& text,
                            std::optional<int> max_tokens);

VisionSpec read_smolvlm_vision(const VisionSettings& given);
VisionSpec read_qwen3_vl_vision(const VisionSettings& given);
VisionSpec read_qwen3_5_vision(const VisionSettings& given);
VisionSpec read_gemma3_vision(const VisionSettings& given);
VisionSpec read_gemma4_vision(const VisionSettings& given);
VisionSpec read_gemma4_unified_vision(const VisionSettings& given);
VisionSpec read_mistral3_vision(const VisionSettings& given);

// The fields that several families share. The callers supply their defaults.

// CLIP's normalisation, as a processor's defaults.
inline constexpr const char* kClipDefaults = R"({"image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711]})";

// The processor's filter and normalisation, and the tower's patch_size and width.
VisionSpec read_common_vision(const Fields& processor, const Fields& vision, const DecoderConfig& text,
                              const char* width_key = "hidden_size");
// Heads that divide the width among them, in multiples of 4 for RoPE on two axes.
Heads read_tower_heads(const Fields& vision, const char* key, int hidden);
// An activation's name in transformers.
ActivationOp::Function read_tower_activation(const Fields& fields, const char* key);
double read_rope_base(const Fields& vision, double usual);
// Both axes have the frequencies of a head of half the width.
std::vector<float> axial_frequencies(double base, int head_dim);

}  // namespace forerun
