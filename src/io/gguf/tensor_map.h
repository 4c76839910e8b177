#pragma once

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "io/gguf/architectures.h"

namespace forerun::gguf {

// Splits "model.layers.3.mlp" into "blk.3." and "mlp". The first is empty for a name outside the layers.
std::pair<std::string, std::string> block_and_rest(const std::string& name);

// A stored matrix that has the rows of two matrices with the same input, one after the other.
struct MergedMatrix {
  std::string name;
  bool is_second;  // the matrix that was asked for has the last rows
};

// Finds a file's tensors by their Hugging Face names. The file must outlive it.
class TensorMap {
 public:
  explicit TensorMap(const File& file);

  // The name of the stored tensor, or those of its two parts. They need not be in the file. A name without a
  // GGUF counterpart is returned unchanged.
  std::vector<std::string> stored_names(const std::string& name) const;
  // The file's merged matrix that holds the matrix `stored`, if there is one.
  std::optional<MergedMatrix> find_merged(const std::string& stored) const;
  // The prefixes of the stored names of all tensors under `prefix`. Outside the layers, only lm_head has any.
  std::vector<std::string> stored_prefixes(const std::string& prefix) const;

 private:
  std::string translated(const std::string& name) const;

  const File& file_;
  const Architecture& architecture_;
  Modules modules_;
};

}  // namespace forerun::gguf
