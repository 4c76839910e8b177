#pragma once

#include <functional>
#include <map>
#include <string_view>
#include <vector>

#include "io/gguf/file.h"

namespace forerun::gguf {

inline constexpr const char* kRopeDivisors = "rope_freqs.weight";

// How a stored tensor differs from that in Hugging Face format. An empty member is no difference.
struct Layout {
  std::function<int(int)> stored_row;
  std::vector<int> stored_inputs;      // where each of a matrix's equal runs of inputs lies
  float (*original)(float) = nullptr;  // for the values of a vector
};

// Modules' names in Hugging Face format and in GGUF. Those of a layer follow its number. A tensor that is no
// module's weight or bias has its whole name here.
using Modules = std::map<std::string_view, std::string_view>;

// What sets an architecture apart.
struct Architecture {
  std::string_view name;
  const char* model_type;  // in config.json
  // `own` has the metadata under the architecture's name, without it.
  void (*add_own)(const File& file, const Fields& own, Json& config);
  Layout (*layout_of)(const Json& config, const std::string& stored_name) = nullptr;
  Modules modules;          // these go before the usual ones
  std::string_view unread;  // the start of the names of tensors that are of no use, if there are any
};

Architecture qwen35();
Architecture qwen35_moe();
Architecture gemma4();
Architecture gemma4_assistant();
Architecture gpt_oss();

void add_experts(const Fields& own, Json& config);  // their number, and how many a token gets

const Architecture& architecture_of(const File& file);

// The config.json of the same model in Hugging Face format.
Json config_of(const File& file);

}  // namespace forerun::gguf
