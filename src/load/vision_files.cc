#include "load/vision_files.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/fail.h"
#include "checkpoint/tensor_names.h"
#include "io/gguf/mmproj.h"
#include "io/gguf/vocabulary.h"
#include "io/model_files.h"

namespace forerun {
namespace {

// Newer checkpoints nest the image processor's settings in processor_config.json.
ConfigFields read_processor(const ModelFiles& files) {
  if (const char* name = "processor_config.json"; files.has(name)) {
    if (const Json config = files.json(name); config.value("image_processor", Json()).is_object())
      return {config["image_processor"], files.source(name)};
  }
  const char* name = "preprocessor_config.json";
  if (!files.has(name)) fail("{} has no {}; download it", files.path().string(), name);
  return {files.json(name), files.source(name)};
}

VisionFiles read_mmproj(const std::string& path, const std::string& model) {
  if (!gguf::is_file(model)) fail("--mmproj is given, but {} is not a GGUF model; leave it out", model);
  const gguf::File text(model);
  if (!gguf::has_tokenizer(text))
    fail("{} needs a tokenizer, and {} has none; use a file with one", path, model);
  const gguf::Mmproj mmproj(path, text);
  return {{mmproj.config(), path}, {mmproj.processor(), path}};
}

}  // namespace

std::optional<VisionFiles> find_vision_files(const EngineOptions& options) {
  if (!options.mmproj.empty()) return read_mmproj(options.mmproj, options.model);
  const ModelFiles files(std::filesystem::path(options.model));
  const ConfigFields config(files.json("config.json"), files.source("config.json"));
  if (!has_tower(string_at(config.json(), "model_type"))) return std::nullopt;
  // Some text-only uploads keep the config of the whole model.
  const auto tensors = open_stored_tensors(files.path(), Role::kTarget, [](const std::string&) {});
  if (std::ranges::none_of(kTowerPrefixes, [&](const char* prefix) { return tensors->has_any(prefix); }))
    return std::nullopt;
  return VisionFiles{config, read_processor(files)};
}

}  // namespace forerun
