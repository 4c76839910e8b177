#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "io/gguf/architectures.h"

namespace forerun::gguf {

// The stored values have the shape [..., first, second, inner], and Hugging Face's [..., second, first,
// inner].
struct SwappedAxes {
  std::int64_t first = 1, second = 1, inner = 1;

  std::int64_t stored_index(std::int64_t index) const {
    const std::int64_t run = index / inner % (first * second);
    return index + (run % first * second + run / first - run) * inner;
  }
  // Whether the swap does more than reorder whole rows of `cols` values.
  bool moves_within(int cols) const { return first > 1 && inner % cols != 0; }
};

// Where an mmproj file has one Hugging Face tensor.
struct TowerTensor {
  std::vector<std::string> names;   // the values of several are concatenated
  std::vector<std::int64_t> shape;  // of each
  SwappedAxes axes;
  float offset = 0;  // the converter has added this to every value
};

// What a model's Hugging Face files would say about images.
struct TowerSettings {
  Json& config;     // the outer config.json
  Json& vision;     // its vision_config
  Json& processor;  // preprocessor_config.json
};

// How one projector type maps to the Hugging Face format.
struct Projector {
  std::string_view type;
  Modules model_types;  // the outer model_type for each GGUF architecture that it serves
  // Adds the type's own settings. `own` is the metadata under "clip.vision.", without that prefix.
  void (*add_own)(const File& file, const Fields& own, TowerSettings settings);
  std::string_view layers;  // the prefix of a layer's number in Hugging Face names
  Modules modules;          // those of a layer lack that prefix and the number
  // Changes `tensor`, which starts with its name from `modules` and its Hugging Face shape.
  void (*adjust)(const File& file, const Json& vision, TowerTensor& tensor) = nullptr;
};

const std::vector<Projector>& projectors();

// An mmproj file, which holds the vision tower of a GGUF model.
class Mmproj {
 public:
  // Throws unless the file has a supported tower whose metadata fits the model's.
  Mmproj(const std::filesystem::path& path, const File& model);

  const File& file() const { return file_; }
  const Json& config() const { return *config_; }
  const Json& processor() const { return *processor_; }

  // The stored name of a Hugging Face tensor, which need not be in the file. Nullopt if no tower of this type
  // has that tensor.
  std::optional<std::string> stored_name(const std::string& name) const;
  // `name` must have a stored name.
  TowerTensor locate(const std::string& name, const std::vector<std::int64_t>& shape) const;
  // Whether the tower must read this stored tensor. A file may also hold an audio encoder.
  static bool is_needed(const std::string& stored);

 private:
  File file_;
  const Projector& projector_;
  std::shared_ptr<const Json> config_, processor_;
};

// Whether the model's architecture is published with a tower. Most models of the llama architecture are not.
bool expects_mmproj(const File& model);

}  // namespace forerun::gguf
