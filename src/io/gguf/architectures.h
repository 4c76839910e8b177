#pragma once

#include <string_view>

#include "io/gguf/file.h"

namespace forerun::gguf {

inline constexpr const char* kRopeDivisors = "rope_freqs.weight";

// What sets an architecture apart.
struct Architecture {
  std::string_view name;
  const char* model_type;  // in config.json
  bool pairs_rows;         // the rows of queries and keys that RoPE turns together are neighbours
  // `own` has the metadata under the architecture's name, without it.
  void (*add_own)(const Fields& own, Json& config);
};

const Architecture& architecture_of(const File& file);

// The config.json of the same model in Hugging Face format.
Json config_of(const File& file);

}  // namespace forerun::gguf
