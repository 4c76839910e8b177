#pragma once

#include <set>
#include <string>
#include <vector>

#include "checkpoint/tensors.h"
#include "io/safetensors.h"

namespace forerun {

// Reads the rows of a BF16, F16 or F32 tensor.
RowReader bf16_rows(const Checkpoint& checkpoint, const StoredTensor& tensor, int cols);

// "mlp.up_proj.weight" gives "mlp.up_proj.".
inline std::string module_of(const std::string& name) { return name.substr(0, name.rfind('.') + 1); }

// The safetensors files of a checkpoint, and which of their tensors the model has used. The methods take
// names relative to `prefix`.
struct StoredFiles {
  std::string folder;
  Checkpoint checkpoint;
  std::string prefix;
  std::set<std::string> taken;  // full names

  const StoredTensor* find(const std::string& name) const { return checkpoint.find(prefix + name); }
  bool has(const std::string& name) const { return find(name) != nullptr; }
  bool is_zero(const StoredTensor& tensor) const;
  void mark_taken(const std::string& name) { taken.insert(prefix + name); }

  // These mark a tensor as taken, and refuse one that is absent or has another shape or type.
  const StoredTensor& take(const std::string& name, const std::vector<std::int64_t>& shape,
                           const std::set<std::string>& types = {"BF16", "F16", "F32"});
  std::vector<float> array(const std::string& name, const std::vector<std::int64_t>& shape);
  std::vector<float> vector(const std::string& name, int size);  // also accepts [1, ..., 1, size]
};

// Matrices in int8 or FP8, with a scale per tensor, per row, or in FP8 per block of 128 x 128.
bool is_scaled(const StoredFiles& files, const std::string& name);
MatrixSource open_scaled_matrix(StoredFiles& files, const std::string& name, int rows, int cols,
                                const Notify& notify);
// Stacked experts in FP8, with a scale per block in `name`_scale_inv.
MatrixSource open_stacked_fp8(StoredFiles& files, const std::string& name, MatrixShape shape);

// Matrices in NVFP4, as ModelOpt or compressed-tensors names their tensors.
bool is_nvfp4(const StoredFiles& files, const std::string& name);
MatrixSource open_nvfp4_matrix(StoredFiles& files, const std::string& name, MatrixShape shape,
                               const Notify& notify);

// DeepSeek-V4's experts: pairs of FP4 codes in `weight`, and E8M0 exponents in `scale`.
bool is_mxfp4(const StoredFiles& files, const std::string& name);
MatrixSource open_mxfp4_matrix(StoredFiles& files, const std::string& name, int rows, int cols);

// Tensors::replace() for safetensors. Experts may also come stacked, as in a `transformers` state dict.
void update_tensors(StoredFiles& files, std::vector<NamedTensor> tensors);

}  // namespace forerun
