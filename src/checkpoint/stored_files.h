#pragma once

#include <set>
#include <string>
#include <vector>

#include "io/safetensors.h"

namespace forerun {

// With its last dot.
inline std::string module_of(const std::string& name) { return name.substr(0, name.rfind('.') + 1); }

// A checkpoint's tensors under one prefix, which names leave out. It notes which of them are taken.
struct StoredFiles {
  std::string folder;
  Checkpoint checkpoint;
  std::string prefix;
  std::set<std::string> taken;  // with the prefix

  const StoredTensor* find(const std::string& name) const { return checkpoint.find(prefix + name); }
  bool has(const std::string& name) const { return find(name) != nullptr; }
  bool is_zero(const StoredTensor& tensor) const;
  void mark_taken(const std::string& name) { taken.insert(prefix + name); }

  // These refuse a tensor that is absent, or of another shape or type.
  const StoredTensor& take(const std::string& name, const std::vector<std::int64_t>& shape,
                           const std::set<std::string>& types = {"BF16", "F16", "F32"});
  std::vector<float> array(const std::string& name, const std::vector<std::int64_t>& shape);
  std::vector<float> vector(const std::string& name, int size);  // [1, 1, size] is one too
};

}  // namespace forerun
