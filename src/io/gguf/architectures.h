#pragma once

#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "io/gguf/file.h"

namespace forerun::gguf {

inline constexpr const char* kRopeDivisors = "rope_freqs.weight";

// How a GGUF tensor differs from its Hugging Face counterpart. An empty member means no difference.
struct Layout {
  // A row's index in the file. For a tensor in two parts, it counts through the first and then the second.
  std::function<int(int)> stored_row;
  std::vector<int> stored_inputs;      // for each equal group of input columns, its index in the file
  float (*original)(float) = nullptr;  // maps a vector's stored value to the Hugging Face one
  // The stored shapes of two parts, unless they are the halves of each matrix.
  std::vector<std::vector<std::int64_t>> part_shapes;
  bool transposes_first = false;  // the first part is a stack of transposed matrices
};

// Maps Hugging Face module names to GGUF ones, without the prefix and number of a layer. A tensor that is not
// a module's weight or bias is listed under its whole name.
using Modules = std::map<std::string, std::string>;

// Where both have a name, `own` wins.
inline Modules joined(const Modules& common, Modules own) {
  own.insert(common.begin(), common.end());
  return own;
}

// Each of `prefixes` followed by each of `endings`.
inline Modules combined(const Modules& prefixes, const Modules& endings) {
  Modules all;
  for (const auto& [prefix, stored_prefix] : prefixes) {
    for (const auto& [ending, stored_ending] : endings) all[prefix + ending] = stored_prefix + stored_ending;
  }
  return all;
}

// The GGUF module names of a matrix and of its two parts. A file has either the whole or the parts.
struct TwoParts {
  std::string_view whole, first, second;
};

// How one GGUF architecture maps to the Hugging Face format.
struct Architecture {
  std::string_view name;
  const char* model_type;  // in config.json
  // Adds the architecture's own config fields. `own` is the metadata under "<name>.", without that prefix.
  void (*add_own)(const File& file, const Fields& own, Json& config) = nullptr;
  // For a tensor that is stored in two parts, `stored_name` is that of the first.
  Layout (*layout_of)(const Json& config, const std::string& stored_name) = nullptr;
  Modules modules;          // these override the common names
  std::string_view unread;  // tensors with this in their names may stay unused
  TwoParts two_parts;       // besides the gate and up projections, which any file may split
  Modules dense_modules;    // these override `modules` in a file without experts
  // A layer's tensors that GGUF stores outside its block. Each maps to a whole tensor name or a metadata key.
  Modules outside_blocks;
  bool reads_mtp = true;  // else the blocks of an MTP layer are set aside
};

using Architectures = std::vector<Architecture>;

Architectures llama_architectures();
Architectures granite_architectures();
Architectures deepseek_architectures();
Architectures deepseek4_architectures();
Architectures qwen35_architectures();
Architectures qwen4_architectures();
Architectures nemotron_architectures();
Architectures lfm2_architectures();
Architectures gemma3_architectures();
Architectures gemma4_architectures();
Architectures gpt_oss_architectures();

// Llama's layout, which interleaves each head's Q and K rows into RoPE pairs. Hugging Face stores two halves.
Layout paired_rows(const Json& config, const std::string& name);

const Architecture& architecture_of(const File& file);

// The config.json of the same model in Hugging Face format.
Json config_of(const File& file);

}  // namespace forerun::gguf
