#include "io/gguf/mmproj.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "base/fail.h"
#include "io/gguf/metadata.h"

namespace forerun::gguf {
namespace {

const Projector& projector_of(const File& file) {
  const Fields metadata = file.metadata();
  if (metadata.text("general.architecture") != "clip" || metadata.flag("clip.has_vision_encoder") != true)
    fail("{} holds no vision tower; use the model's mmproj file", file.name());
  // Files with an audio encoder have a type for each encoder.
  const char* key = metadata.find("clip.vision.projector_type") != nullptr ? "clip.vision.projector_type"
                                                                           : "clip.projector_type";
  const std::string type = metadata.required_text(key);
  std::vector<std::string_view> known;
  for (const Projector& projector : projectors()) {
    if (projector.type == type) return projector;
    known.push_back(projector.type);
  }
  metadata.refuse(key, fmt::format("one of {}", fmt::join(known, ", ")));
}

void require_fit(const File& file, const File& model, const std::string& what, std::size_t own,
                 std::size_t wanted) {
  if (own != wanted)
    fail("{} is for a model with {} of {}, and {} has {}; use that model's own mmproj file", file.name(),
         what, own, model.name(), wanted);
}

std::vector<double> channels_of(const File& file, const std::string& key) {
  std::vector<double> values = file.numbers(key);
  if (values.size() != 3 || !std::ranges::all_of(values, [](double value) { return std::abs(value) < 1e6; }))
    file.metadata().refuse(key, "a list of three numbers, each below a million");
  return values;
}

}  // namespace

Mmproj::Mmproj(const std::filesystem::path& path, const File& model)
    : file_(path), projector_(projector_of(file_)) {
  const std::string architecture(architecture_of(model).name);
  if (!projector_.model_types.contains(architecture))
    fail("{} has a {} tower, which does not fit the {} model {}; use that model's own mmproj file",
         file_.name(), projector_.type, architecture, model.name());
  const Json values = metadata_under(file_, "clip.vision.");
  const Fields own(values, file_.name() + ": clip.vision.");
  Json config{{"model_type", projector_.model_types.at(architecture)}, {"text_config", config_of(model)}};
  require_fit(file_, model, "a width", own.count("projection_dim"), config["text_config"]["hidden_size"]);

  Json vision{{"patch_size", own.count("patch_size")}};
  Json processor{{"image_mean", channels_of(file_, "clip.vision.image_mean")},
                 {"image_std", channels_of(file_, "clip.vision.image_std")}};
  projector_.add_own(file_, own, {config, vision, processor});
  if (const auto count = model.metadata().integer(architecture + ".n_deepstack_layers"))
    require_fit(file_, model, "a deepstack depth", vision["deepstack_visual_indexes"].size(), *count);
  config["vision_config"] = std::move(vision);
  config_ = std::make_shared<const Json>(std::move(config));
  processor_ = std::make_shared<const Json>(std::move(processor));
}

std::optional<std::string> Mmproj::stored_name(const std::string& name) const {
  std::string block;
  std::string rest = name;
  // Qwen numbers its deepstack mergers from 0, and GGUF by the layers that they read.
  constexpr std::string_view kMergers = "model.visual.deepstack_merger_list.";
  const Json layers = config().at("vision_config").value("deepstack_visual_indexes", Json::array());
  for (std::size_t i = 0; i < layers.size(); ++i) {
    if (const std::string prefix = fmt::format("{}{}.", kMergers, i); name.starts_with(prefix)) {
      block = fmt::format("v.deepstack.{}.", layers[i].get<int>());
      rest = name.substr(prefix.size());
    }
  }
  if (const std::string_view prefix = projector_.layers; !prefix.empty() && name.starts_with(prefix)) {
    const std::size_t end = name.find('.', prefix.size()) + 1;
    block = "v.blk." + name.substr(prefix.size(), end - prefix.size());
    rest = name.substr(end);
  }
  if (block.empty() && !name.starts_with("model.")) return std::nullopt;
  const Modules& modules = projector_.modules;
  if (const auto whole = modules.find(rest); whole != modules.end()) return block + whole->second;
  const std::size_t end = rest.rfind('.');
  const auto module = modules.find(rest.substr(0, end));
  if (module == modules.end()) return std::nullopt;
  return block + module->second + rest.substr(end);
}

TowerTensor Mmproj::locate(const std::string& name, const std::vector<std::int64_t>& shape) const {
  TowerTensor tensor{{stored_name(name).value_or(name)}, shape};
  if (projector_.adjust != nullptr) projector_.adjust(file_, config().at("vision_config"), tensor);
  return tensor;
}

// llama.cpp copies the text model's embedding of [IMG_BREAK] into Pixtral's file.
bool Mmproj::is_needed(const std::string& stored) {
  return !stored.starts_with("a.") && !stored.starts_with("mm.a.") && stored != "v.token_embd.img_break";
}

bool expects_mmproj(const File& model) {
  const std::string architecture(architecture_of(model).name);
  return architecture != "llama" && std::ranges::any_of(projectors(), [&](const Projector& projector) {
           return projector.model_types.contains(architecture);
         });
}

}  // namespace forerun::gguf
