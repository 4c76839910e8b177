#pragma once

#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "backend/arena.h"
#include "checkpoint/tensors.h"
#include "comm/ranks.h"

namespace forerun {

// A matrix that a back end has packed. A drafter may share it with its target.
using WeightPtr = std::shared_ptr<const Weight>;

// The kinds of weights that may be placed in host memory.
enum class WeightKind { kFixed, kDense, kExperts };

struct PendingWeight {
  WeightPtr* handle;
  WeightSource source;
  WeightKind kind;
  int layer;  // -1 outside a decoder's layers
};

// For each weight, [group][input]: how much an error at that input counts. It is llama.cpp's importance
// matrix.
using Importances = std::map<const Weight*, std::vector<float>>;

struct WeightOptions {
  Precision precision = Precision::kBf16;  // what --quant asks for
  bool widens_bytes = false;  // int8 and FP8 weights run in bf16, so that activations are not quantised
  Notify notify = [](const std::string&) {};
  bool may_refit = false;      // keep the sources of int4 weights, for LayerStack::refit()
  bool has_many_rows = false;  // as in WeightSource
  std::function<void(std::span<PendingWeight>)> place;  // may set their placements before they are packed
};

struct PackedBytes {
  std::size_t device = 0;
  std::size_t host = 0;  // of the weights with Placement::kHost

  std::size_t all() const { return device + host; }
  void add(std::size_t bytes, bool is_on_host) { (is_on_host ? host : device) += bytes; }
};

// Moves one model's tensors into a back end. It reads small tensors at once and keeps the matrices for
// pack_all(), so that every name and shape, and the memory, is checked before the long work begins.
class WeightLoader {
 public:
  // `vectors` gets the small tensors.
  WeightLoader(Backend& backend, Tensors& tensors, Arena& vectors, WeightOptions options);

  Backend& backend() const { return backend_; }
  Tensors& tensors() const { return tensors_; }
  Precision precision() const { return options_.precision; }
  bool is_quantized() const { return has_kept_format_ || precision() != Precision::kBf16; }

  // These read to the host, and refuse values that are not finite.
  std::vector<float> floats(const std::string& name, int size) const;
  std::vector<float> array(const std::string& name, const std::vector<std::int64_t>& shape) const;
  // The stored matrix has cols.whole columns, of which only the slice is kept.
  MatrixSource matrix(const std::string& name, int rows, Slice cols, int stacked = 0) const;
  // An embedding or a head. Vocabularies may differ in their padding, so the last rows are dropped, or rows
  // of zeros are added, to give `wanted`.
  MatrixSource table(const std::string& module, int stored, int wanted, Slice width) const;

  template <class T>
  DeviceSpan<T> upload(const std::vector<T>& values) const {
    return vectors_.copy_of(values);
  }
  const float* vector(const std::string& name, Slice slice) const;  // reads and uploads

  // These choose a matrix's format. Stored int8 or FP8 is kept unless --quant names another format. Stored
  // codes (AWQ, GPTQ, GGUF) are kept unless it asks for fewer bits or for FP8.
  WeightSource as_linear(MatrixSource matrix);
  // EmbedOp cannot read int8 with one scale or FP8, so an embedding or head never stays in those formats. If
  // precision() is FP8, its default is int8 in groups.
  WeightSource as_table(MatrixSource matrix, std::optional<Precision> precision = {});
  static WeightSource as_bf16(MatrixSource matrix);

  void enter_layer(int layer) { layer_ = layer; }  // as in PendingWeight
  void pack_later(WeightPtr& handle, WeightSource source, WeightKind kind = WeightKind::kFixed);
  std::span<PendingWeight> pending() { return pending_; }
  // The pending weights that will be quantised to int4 here, if the options allow a refit.
  std::vector<PendingWeight> refittable() const;
  // Unless `ranks` is null, all ranks must call it together.
  PackedBytes pack_all(Ranks* ranks);

 private:
  WeightSource as_precision(MatrixSource matrix, Precision precision);

  Backend& backend_;
  Tensors& tensors_;
  Arena& vectors_;
  WeightOptions options_;
  std::vector<PendingWeight> pending_;
  int layer_ = -1;
  bool has_kept_format_ = false;
};

}  // namespace forerun
