#include "load/vision_spec.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/fail.h"

namespace forerun {
namespace {

constexpr int kLongestEdge = 4096;  // transformers scales no picture beyond this

// The image processor's settings and their source. Newer checkpoints nest them in processor_config.json.
std::pair<Json, std::string> processor_settings(const ModelFiles& files) {
  if (const char* name = "processor_config.json"; files.has(name)) {
    if (const Json config = files.json(name); config.contains("image_processor"))
      return {config["image_processor"], files.source(name)};
  }
  const char* name = "preprocessor_config.json";
  if (!files.has(name))
    fail("{} has no {}, which images need; download it, or use --language-model-only", files.path().string(),
         name);
  return {files.json(name), files.source(name)};
}

int read_edge(const Fields& fields, const char* key, int usual) {
  const std::optional<Fields> size = fields.object(key);
  const int edge = size ? size->count("longest_edge") : usual;
  if (edge > kLongestEdge) fields.refuse(key, fmt::format("a longest_edge of at most {}", kLongestEdge));
  return edge;
}

std::array<double, 3> read_channels(const Fields& fields, const char* key) {
  const Json* given = fields.find(key);
  if (given == nullptr) return {0.5, 0.5, 0.5};
  const Json list = given->is_number() ? Json{*given, *given, *given} : *given;
  if (!list.is_array() || list.size() != 3 || !std::ranges::all_of(list, &Json::is_number))
    fields.refuse(key, "a number, or a list of three");
  return list.get<std::array<double, 3>>();
}

void read_normalisation(const Fields& fields, TowerConfig& tower) {
  const double scale =
      fields.flag("do_rescale").value_or(true) ? fields.number("rescale_factor").value_or(1 / 255.0) : 1;
  const bool normalises = fields.flag("do_normalize").value_or(true);
  const auto means = normalises ? read_channels(fields, "image_mean") : std::array{0.0, 0.0, 0.0};
  const auto deviations = normalises ? read_channels(fields, "image_std") : std::array{1.0, 1.0, 1.0};
  for (int channel = 0; channel < 3; ++channel) {
    if (deviations[channel] <= 0) fields.refuse("image_std", "positive");
    tower.gain[channel] = static_cast<float>(scale / deviations[channel]);
    tower.offset[channel] = static_cast<float>(-means[channel] / deviations[channel]);
  }
}

}  // namespace

std::optional<VisionSpec> read_vision_spec(const ModelFiles& files, int text_hidden) {
  const Json config = files.json("config.json");
  if (string_at(config, "model_type") != "idefics3") return std::nullopt;
  const std::string source = files.source("config.json");
  const Fields outer(config, source + ": ");
  const std::optional<Fields> vision = outer.object("vision_config");
  if (!vision) outer.refuse("vision_config", "an object");
  VisionSpec spec{.tower = read_siglip(ConfigFields(vision->json(), source + ": vision_config"),
                                       outer.count("scale_factor", 2), text_hidden),
                  .placeholder = outer.integer("image_token_id").value_or(128257)};

  const auto [settings, settings_source] = processor_settings(files);
  const Fields fields(settings, settings_source + ": ");
  const int filter = fields.integer("resample").value_or(1);
  if (filter < 1 || filter > 3) fields.refuse("resample", "1, 2 or 3");
  if (!fields.flag("do_resize").value_or(true)) fields.refuse("do_resize", "true");
  spec.tiling = {.tile = read_edge(fields, "max_image_size", 364),
                 .longest_edge = read_edge(fields, "size", 4 * 364),
                 .splits = fields.flag("do_image_splitting").value_or(true),
                 .filter = static_cast<Filter>(filter)};
  if (spec.tiling.tile != spec.tower.tile)
    fields.refuse("max_image_size", fmt::format("the tower's image_size, {}", spec.tower.tile));
  read_normalisation(fields, spec.tower);
  return spec;
}

}  // namespace forerun
