#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <string>

#include "checkpoint/tensors.h"
#include "io/safetensors.h"

namespace forerun {

inline constexpr const char* kAdapterConfigFile = "adapter_config.json";
inline constexpr const char* kAdapterWeightsFile = "adapter_model.safetensors";

// A LoRA adapter as PEFT saves it.
struct Adapter {
  // What the adapter does to one tensor W of the model.
  struct Change {
    const StoredTensor* saved = nullptr;  // a full copy that replaces W, as from modules_to_save
    bool saved_as_base = false;           // the copy is a `base_layer`, so it replaces a tied table too
    const StoredTensor* a = nullptr;      // W + scale * B A
    const StoredTensor* b = nullptr;
    bool is_transposed = false;                // true for an embedding
    const StoredTensor* magnitudes = nullptr;  // DoRA's norm for each row of the sum
    int rank = 0;
    float scale = 0;
  };

  // It leaves out the changes to a vision tower, unless `base` has that tower.
  Adapter(const std::filesystem::path& path, const Notify& notify, const Tensors* base = nullptr);

  std::string folder;
  Checkpoint file;
  std::map<std::string, Change> changes;  // by the name of the model's tensor
};

// Refuses unsupported PEFT features. It reads only adapter_config.json.
void check_adapter_config(const std::filesystem::path& folder);

// A hash of the adapter's config and weights.
std::string adapter_fingerprint(const std::filesystem::path& folder);

// Applies the adapter in `folder` to `base`; its factors appear in MatrixSource::lora. Names and shapes are
// checked at once, from the headers alone. DoRA's gains are computed later, on `threads` threads.
std::unique_ptr<Tensors> apply_adapter(std::unique_ptr<Tensors> base, const std::filesystem::path& folder,
                                       const Notify& notify, int threads);

}  // namespace forerun
