#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "ops/operands.h"
#include "base/notices.h"
#include "forerun/weights.h"

namespace forerun {

class Checkpoint;
struct StoredTensor;

// As RowReader.
using FloatReader = std::function<void(int first, int count, float* rows)>;

FloatReader float_rows(const Checkpoint& checkpoint, const StoredTensor& tensor, int cols);
RowReader in_bf16(FloatReader read, int cols);

// A model's tensors by name. Asking for one that is missing or has another shape is an error that names it.
class Tensors {
 public:
  virtual ~Tensors() = default;

  // For tensors that may be absent.
  virtual bool has(const std::string& name) const = 0;
  virtual bool has_any(const std::string& /*prefix*/) const { return false; }
  // Of a matrix, from the header alone. Nothing for other tensors, or if the header does not tell.
  struct Extent {
    std::int64_t rows;
    std::int64_t cols;
  };
  virtual std::optional<Extent> extent_of(const std::string& /*name*/) const { return std::nullopt; }
  // A quantised one is widened.
  virtual RowReader matrix(const std::string& name, int rows, int cols) = 0;
  // kW8A8 or kFp8 for a matrix that byte_rows() gives as it is stored.
  virtual Precision format_of(const std::string& /*name*/, int /*cols*/) const { return Precision::kBf16; }
  virtual ByteReader byte_rows(const std::string& /*name*/, int /*rows*/, int /*cols*/) { return {}; }
  // The rows of `count` matrices in one tensor.
  virtual RowReader stack(const std::string& name, int count, int rows, int cols) {
    return matrix(name, count * rows, cols);
  }
  // Those two as they are stored, if that is in codes.
  virtual std::optional<CodedMatrix> coded_matrix(const std::string& /*name*/, int /*rows*/, int /*cols*/) {
    return std::nullopt;
  }
  virtual std::optional<CodedMatrix> coded_stack(const std::string& /*name*/, int /*count*/, int /*rows*/,
                                                 int /*cols*/) {
    return std::nullopt;
  }
  // The adapter of a matrix, which no other call applies. Whoever reads a model's matrix must ask.
  virtual std::optional<LoraTerm> lora(const std::string& /*name*/, int /*rows*/, int /*cols*/) {
    return std::nullopt;
  }
  // Of a tensor of unsigned bytes: fills `out` from an offset on.
  using RawReader = std::function<void(std::size_t offset, std::span<std::uint8_t> out)>;
  virtual RawReader raw(const std::string& /*name*/, const std::vector<std::int64_t>& /*shape*/) {
    return {};
  }
  virtual std::vector<float> vector(const std::string& name, int size) = 0;
  virtual std::vector<float> array(const std::string& name, const std::vector<std::int64_t>& shape) = 0;
  virtual std::vector<std::int64_t> integers(const std::string& name) = 0;
  // Call when the model has all it wants.
  virtual void account_for_the_rest() const {}
  virtual void set_aside(const std::string& /*prefix*/) {}  // these need no account
  // For what is read from now on. Changes nothing if it refuses one, or if the others can no longer be
  // read as they were.
  virtual void replace(std::vector<NamedTensor>&& /*tensors*/) { FORERUN_CHECK(false); }
};

// Passes the calls on, for views that change some.
class TensorsView : public Tensors {
 public:
  explicit TensorsView(Tensors& stored) : stored_(stored) {}

  bool has(const std::string& name) const override { return stored_.has(name); }
  bool has_any(const std::string& prefix) const override { return stored_.has_any(prefix); }
  RowReader matrix(const std::string& name, int rows, int cols) override {
    return stored_.matrix(name, rows, cols);
  }
  Precision format_of(const std::string& name, int cols) const override {
    return stored_.format_of(name, cols);
  }
  ByteReader byte_rows(const std::string& name, int rows, int cols) override {
    return stored_.byte_rows(name, rows, cols);
  }
  RowReader stack(const std::string& name, int count, int rows, int cols) override {
    return stored_.stack(name, count, rows, cols);
  }
  std::optional<CodedMatrix> coded_matrix(const std::string& name, int rows, int cols) override {
    return stored_.coded_matrix(name, rows, cols);
  }
  std::optional<CodedMatrix> coded_stack(const std::string& name, int count, int rows, int cols) override {
    return stored_.coded_stack(name, count, rows, cols);
  }
  std::optional<LoraTerm> lora(const std::string& name, int rows, int cols) override {
    return stored_.lora(name, rows, cols);
  }
  RawReader raw(const std::string& name, const std::vector<std::int64_t>& shape) override {
    return stored_.raw(name, shape);
  }
  std::vector<float> vector(const std::string& name, int size) override { return stored_.vector(name, size); }
  std::vector<float> array(const std::string& name, const std::vector<std::int64_t>& shape) override {
    return stored_.array(name, shape);
  }
  std::vector<std::int64_t> integers(const std::string& name) override { return stored_.integers(name); }
  void account_for_the_rest() const override { stored_.account_for_the_rest(); }
  void set_aside(const std::string& prefix) override { stored_.set_aside(prefix); }
  void replace(std::vector<NamedTensor>&& tensors) override { stored_.replace(std::move(tensors)); }

 protected:
  Tensors& stored_;
};

// Where Qwen3.5 and MiMo keep their MTP layers. DeepSeek's follow the model's own.
inline constexpr const char* kQwenMtpPrefix = "mtp.";
inline constexpr const char* kMimoMtpPrefix = "model.mtp_layers.";

// A drafter that misses a tensor only guesses badly, so none of its tensors may go unused.
enum class Role { kTarget, kDrafter };

// The name that a tensor of a multimodal checkpoint has in its text model alone.
std::string text_model_name(const std::string& name);

// From a folder's safetensors files: in bf16, fp16 or fp32, and matrices also in int8 or FP8 with scales, or
// packed as AWQ, GPTQ or compressed-tensors do. Only the tensors under `prefix` are seen, without it. A GGUF
// file may stand for the folder.
std::unique_ptr<Tensors> open_stored_tensors(const std::filesystem::path& folder, Role role,
                                             const Notify& notify, const std::string& prefix = "");

// Refuses a tensor that holds a NaN or an infinity, when it is read. Rounding would turn those into numbers.
std::unique_ptr<Tensors> require_finite(Tensors& tensors);

// Matrices scaled by 1 / sqrt(cols), and vectors around 1 for norms and 0 for biases. `format` is
// that of the layers' matrices; kCodes stands for experts in MXFP4.
std::unique_ptr<Tensors> make_random_tensors(std::uint64_t seed, bool with_head,
                                             Precision format = Precision::kBf16);

}  // namespace forerun
