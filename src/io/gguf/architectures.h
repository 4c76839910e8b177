#pragma once

#include <functional>
#include <map>
#include <string_view>
#include <vector>

#include "io/gguf/file.h"

namespace forerun::gguf {

inline constexpr const char* kRopeDivisors = "rope_freqs.weight";

// How a GGUF tensor differs from its Hugging Face counterpart. An empty member means no difference.
struct Layout {
  std::function<int(int)> stored_row;
  std::vector<int> stored_inputs;      // for each equal group of input columns, its index in the file
  float (*original)(float) = nullptr;  // maps a vector's stored value to the Hugging Face one
};

// Maps Hugging Face module names to GGUF ones, without the prefix and number of a layer. A tensor that is not
// a module's weight or bias is listed under its whole name.
using Modules = std::map<std::string_view, std::string_view>;

// How one GGUF architecture maps to the Hugging Face format.
struct Architecture {
  std::string_view name;
  const char* model_type;  // in config.json
  // Adds the architecture's own config fields. `own` is the metadata under "<name>.", without that prefix.
  void (*add_own)(const File& file, const Fields& own, Json& config) = nullptr;
  Layout (*layout_of)(const Json& config, const std::string& stored_name) = nullptr;
  Modules modules;          // these override the common names
  std::string_view unread;  // name prefix of tensors to ignore, if any
};

Architecture qwen35();
Architecture qwen35_moe();
Architecture gemma4();
Architecture gemma4_assistant();
Architecture gpt_oss();

void add_experts(const Fields& own, Json& config);  // the expert count and the experts per token

const Architecture& architecture_of(const File& file);

// The config.json of the same model in Hugging Face format.
Json config_of(const File& file);

}  // namespace forerun::gguf
