#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <numeric>
#include <span>
#include <string>
#include <vector>

#include "base/notices.h"
#include "checkpoint/matrix_source.h"
#include "forerun/weights.h"

namespace forerun {

inline std::int64_t elements_in(const std::vector<std::int64_t>& shape) {
  return std::reduce(shape.begin(), shape.end(), std::int64_t{1}, std::multiplies());
}

// The shape of a matrix, or of a 3-D tensor with `stacked` matrices, such as all experts of a layer.
struct MatrixShape {
  int rows;
  int cols;
  int stacked = 0;

  int all_rows() const { return stacked > 0 ? stacked * rows : rows; }
  std::vector<std::int64_t> dims() const {
    return stacked > 0 ? std::vector<std::int64_t>{stacked, rows, cols}
                       : std::vector<std::int64_t>{rows, cols};
  }
};

// A checkpoint's tensors by name. Asking for a missing tensor, or with the wrong shape, throws an Error.
class Tensors {
 public:
  virtual ~Tensors() = default;

  virtual bool has(const std::string& name) const = 0;
  virtual bool has_any(const std::string& /*prefix*/) const { return false; }
  // Whether any tensor is made up when it is asked for. Then has() only chooses among optional layouts.
  virtual bool is_random() const { return false; }
  // Whether the matrix is stored as quantised codes, as by AWQ or GPTQ.
  virtual bool has_codes(const std::string& /*name*/) const { return false; }
  // A tensor's shape, from the file's header alone. Empty if the header does not tell.
  virtual std::vector<std::int64_t> shape_of(const std::string& /*name*/) const { return {}; }

  // Stacked matrices are concatenated along their rows.
  virtual MatrixSource matrix(const std::string& name, MatrixShape shape) = 0;
  virtual std::vector<float> vector(const std::string& name, int size) { return array(name, {size}); }
  virtual std::vector<float> array(const std::string& name, const std::vector<std::int64_t>& shape) = 0;
  virtual std::vector<std::int64_t> integers(const std::string& name) = 0;
  // Reads integers that must lie from 0 to below `end`.
  virtual std::vector<int> indices(const std::string& name, const std::vector<std::int64_t>& shape,
                                   int end) = 0;
  // Reads a tensor of unsigned bytes: the reader fills `out` from an offset on.
  using RawReader = std::function<void(std::size_t offset, std::span<std::uint8_t> out)>;
  virtual RawReader raw(const std::string& /*name*/, const std::vector<std::int64_t>& /*shape*/) {
    return {};
  }

  // Once the model has asked for all its tensors: refuses or reports those that it has not asked for.
  virtual void check_unused() const {}
  // Tensors under `prefix` may stay unused.
  virtual void ignore(const std::string& /*prefix*/) {}

  // For weight updates: later reads return these tensors instead of the stored ones. Throws, and changes
  // nothing, if one is invalid or if the checkpoint's files have been modified.
  virtual void replace(std::vector<NamedTensor>&& /*tensors*/) { FORERUN_CHECK(false); }
};

// Forwards every call to `stored`. A subclass overrides the calls that it changes.
class TensorsView : public Tensors {
 public:
  explicit TensorsView(Tensors& stored) : stored_(stored) {}

  bool has(const std::string& name) const override { return stored_.has(name); }
  bool has_any(const std::string& prefix) const override { return stored_.has_any(prefix); }
  bool is_random() const override { return stored_.is_random(); }
  bool has_codes(const std::string& name) const override { return stored_.has_codes(name); }
  std::vector<std::int64_t> shape_of(const std::string& name) const override {
    return stored_.shape_of(name);
  }
  MatrixSource matrix(const std::string& name, MatrixShape shape) override {
    return stored_.matrix(name, shape);
  }
  std::vector<float> vector(const std::string& name, int size) override { return stored_.vector(name, size); }
  std::vector<float> array(const std::string& name, const std::vector<std::int64_t>& shape) override {
    return stored_.array(name, shape);
  }
  std::vector<std::int64_t> integers(const std::string& name) override { return stored_.integers(name); }
  std::vector<int> indices(const std::string& name, const std::vector<std::int64_t>& shape,
                           int end) override {
    return stored_.indices(name, shape, end);
  }
  RawReader raw(const std::string& name, const std::vector<std::int64_t>& shape) override {
    return stored_.raw(name, shape);
  }
  void check_unused() const override { stored_.check_unused(); }
  void ignore(const std::string& prefix) override { stored_.ignore(prefix); }
  void replace(std::vector<NamedTensor>&& tensors) override { stored_.replace(std::move(tensors)); }

 protected:
  Tensors& stored_;
};

// A drafter's unused tensors are errors, since a miswired drafter would silently draft badly. kPooling
// is for embedding models and rerankers, which may be saved without a head.
enum class Role { kTarget, kDrafter, kPooling };

// Throws unless every value lies from 0 to below `end`. `name` is the tensor's.
std::vector<int> require_indices(const std::vector<std::int64_t>& values, const std::string& name, int end);

// Opens a GGUF file, or a folder's safetensors files. Those may be in bf16, fp16 or fp32, and their matrices
// also in int8, FP8 or NVFP4 with scales, or packed as AWQ, GPTQ or compressed-tensors do. Only the tensors
// under `prefix` are seen, and their names leave it out.
std::unique_ptr<Tensors> open_stored_tensors(const std::filesystem::path& folder, Role role,
                                             const Notify& notify, const std::string& prefix = "");
// Gives a GGUF file's tensors their Hugging Face names and layouts. `prefix` is empty or a layer's.
std::unique_ptr<Tensors> open_gguf_tensors(const std::filesystem::path& path, const Notify& notify,
                                           const std::string& prefix);
// Adds the vision tower in `mmproj`, under its Hugging Face names, to the tensors of the GGUF file `model`.
std::unique_ptr<Tensors> with_mmproj(std::unique_ptr<Tensors> text, const std::filesystem::path& model,
                                     const std::filesystem::path& mmproj, const Notify& notify);

// Random weights for tests and benchmarks: matrices scaled by 1 / sqrt(cols), norms around 1 and biases
// around 0. `format` is that of the layers' matrices; kCodes stands for experts in MXFP4.
std::unique_ptr<Tensors> make_random_tensors(std::uint64_t seed, bool with_head,
                                             Precision format = Precision::kBf16);

}  // namespace forerun
