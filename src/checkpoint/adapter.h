#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <string>

#include "io/safetensors.h"
#include "checkpoint/tensors.h"

namespace forerun {

inline constexpr const char* kAdapterConfigFile = "adapter_config.json";
inline constexpr const char* kAdapterWeightsFile = "adapter_model.safetensors";

// A LoRA adapter as PEFT saves it.
struct Adapter {
  // Of one of the model's tensors.
  struct Change {
    const StoredTensor* saved = nullptr;  // takes its place
    bool saved_as_base = false;           // and that of a table that is tied to it
    const StoredTensor* a = nullptr;      // it gains scale * b a
    const StoredTensor* b = nullptr;
    bool is_transposed = false;                // as for an embedding
    const StoredTensor* magnitudes = nullptr;  // DoRA's lengths for the rows of the sum
    int rank = 0;
    float scale = 0;
  };

  Adapter(const std::filesystem::path& path, const Notify& notify);

  std::string folder;
  Checkpoint file;
  std::map<std::string, Change> changes;
};

// Refuses what the config in that folder shows to be unsupported. It needs no weights.
void check_adapter_config(const std::filesystem::path& folder);

// A hash of its two files.
std::string adapter_fingerprint(const std::filesystem::path& folder);

// `base` with the adapter in that folder, whose factors Tensors::lora() gives. It refuses names and shapes
// that do not fit, and reads only headers for that. DoRA's gains are computed on `threads` threads.
std::unique_ptr<Tensors> apply_adapter(std::unique_ptr<Tensors> base, const std::filesystem::path& folder,
                                       const Notify& notify, int threads);

}  // namespace forerun
