#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "forerun/weights.h"
#include "io/descriptor.h"

namespace forerun {

inline constexpr const char* kWeightsFile = "model.safetensors";
inline constexpr const char* kShardIndexFile = "model.safetensors.index.json";
inline constexpr const char* kModelSlimFile = "quant_model_description.json";

// A row-major, little-endian tensor. `bytes` agrees with the dtype and the shape, and lies inside the file.
struct StoredTensor {
  std::string dtype;  // as in the file: "BF16", "F16", "F32", "I64", ...
  std::vector<std::int64_t> shape;
  std::size_t bytes = 0;
  std::size_t shard = 0;        // which of the checkpoint's files
  std::uint64_t offset = 0;     // from the start of that file
  std::vector<std::byte> held;  // the data in memory, if the tensor was replaced or is from a torch archive
};

// The weights in a model folder. Opening checks every header and reads no tensor.
class Checkpoint {
 public:
  // With `or_torch_archive`, a folder without safetensors may have pytorch_model.bin, which is read whole.
  explicit Checkpoint(const std::filesystem::path& folder, bool or_torch_archive = false);

  // Opens a single safetensors file of any name.
  static Checkpoint of_file(const std::filesystem::path& path);

  const StoredTensor* find(const std::string& name) const;

  std::vector<std::string> names() const;  // sorted

  // Fills `out`, starting `byte_offset` into the tensor. Thread-safe. It does not use mmap, so a tensor that
  // is repacked piece by piece never counts twice towards the memory of the process.
  void read(const StoredTensor& tensor, std::size_t byte_offset, std::span<std::byte> out) const;

  // The bytes of `count` rows, from row `first` on.
  std::vector<std::uint8_t> rows(const StoredTensor& tensor, int first, int count,
                                 std::size_t row_bytes) const;

  // Reads `count` values of a BF16, F16 or F32 tensor as floats.
  std::vector<float> floats(const StoredTensor& tensor, std::size_t start, std::size_t count) const;

  template <class T>
  std::vector<T> all(const StoredTensor& tensor) const {
    std::vector<T> values(tensor.bytes / sizeof(T));
    read(tensor, 0, std::as_writable_bytes(std::span(values)));
    return values;
  }

  // Throws if the tensor's file has been modified since it was opened.
  void check_still_there(const std::string& name) const;

  // Adds an in-memory tensor, replacing any with the same name.
  void hold(NamedTensor tensor);

  void rename(std::string (*name_for)(const std::string& name));

 private:
  Checkpoint() = default;

  std::vector<Descriptor> shards_;
  std::map<std::string, StoredTensor> tensors_;
};

// Maps each shard to the names of its tensors. Refuses a shard path that leaves the index's folder.
std::map<std::string, std::vector<std::string>> read_shard_index(const std::filesystem::path& path);

}  // namespace forerun
