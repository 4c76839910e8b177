#pragma once

#include <string>
#include <utility>
#include <vector>

#include "io/gguf/architectures.h"

namespace forerun::gguf {

// Splits "model.layers.3.mlp" into "blk.3." and "mlp". The first is empty for a name outside the layers.
std::pair<std::string, std::string> block_and_rest(const std::string& name);

// Finds a file's tensors by their Hugging Face names. The file must outlive it.
class TensorMap {
 public:
  explicit TensorMap(const File& file);

  // The name of the stored tensor, or those of its two parts. They need not be in the file. A name without a
  // GGUF counterpart is returned unchanged.
  std::vector<std::string> stored_names(const std::string& name) const;
  // How the stored names of the tensors under `prefix` begin. Outside the layers, only lm_head has an answer.
  std::vector<std::string> stored_prefixes(const std::string& prefix) const;

 private:
  std::string translated(const std::string& name) const;

  const File& file_;
  const Architecture& architecture_;
  Modules modules_;
};

}  // namespace forerun::gguf
