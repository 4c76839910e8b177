#pragma once

#include <functional>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "backend/quantize.h"
#include "models/layer.h"
#include "checkpoint/tensors.h"

namespace forerun {

inline WeightSource gated(WeightSource source, Gate gate) {
  source.gated = true;
  source.gate = gate;
  return source;
}

inline WeightSource in_groups(WeightSource source, int groups) {
  source.outputs /= groups;
  source.groups = groups;
  return source;
}

// Only `count` of its outputs, from `first` on.
WeightSource some_outputs(WeightSource source, int first, int count);

// Null ones count for nothing.
std::size_t bytes_of(std::initializer_list<const std::unique_ptr<Weight>*> weights);

// Reads small tensors at once and keeps the matrices for pack_all(), so that every name and shape, and the
// memory, is checked before the long work begins. Tensors go by module: the name without ".weight".
class WeightLoader {
 public:
  struct Part {
    std::string module;
    int outputs;
    // If they are not just its rows: their number, and the one behind each output.
    int stored = outputs;
    std::function<int(int)> stored_row;
  };

  // Shapes are those of the layers, which may be a shard's.
  WeightLoader(
      Layers& layers, Tensors& tensors, Arena& vectors, Precision precision,
      const Notify& notify = [](const std::string&) {});

  Precision precision() const { return precision_; }

  bool has(const std::string& name) const { return tensors_.has(name); }
  void set_aside(const std::string& prefix) { tensors_.set_aside(prefix); }
  bool has_kept_format() const { return has_kept_format_; }
  bool has_widened_bytes() const { return has_widened_bytes_; }
  bool has_widened_codes() const { return has_widened_codes_; }

  std::vector<float> array(const std::string& name, const std::vector<std::int64_t>& shape) {
    return tensors_.array(name, shape);
  }
  const float* keep(const std::vector<float>& values) { return vectors_.copy_of(values).data; }
  const float* vector(const std::string& name, int size);
  Norm norm(const std::string& module, int size);
  Norm shifted_norm(const std::string& module, int size);  // with the bias that a quantiser may have given it

  // Linear layers with the same inputs, stacked into one. The inputs are vectors of the given widths side by
  // side, which the result takes each padded like a matrix row. A checkpoint's int8, FP8 or codes stay so if
  // all parts have them, and no other precision, or for codes no smaller one, is asked for.
  WeightSource linear(const std::vector<Part>& parts, const std::vector<int>& inputs, bool biased = false);

  // In bf16, whatever is stored or asked for.
  WeightSource unrounded(const std::vector<Part>& parts, int inputs, bool biased = false);
  WeightSource stack(const std::string& name, int groups, int outputs, int inputs, bool biased = false);

  // Takes several of the target's streams. It is never quantised: their outliers would drown their
  // neighbours.
  WeightSource fusion(const std::string& module, int outputs, int taps, int width);

  // A row for each token. Vocabularies may differ in their padding, so `wanted` rows are made of the stored
  // ones: the last are dropped, or zeros follow them. It takes int8 in place of FP8, which embed() cannot
  // read.
  WeightSource table(const std::string& module, int stored, int wanted, int width,
                     std::optional<Precision> precision = {});

  // All of a layer but its attention_norm and kv.
  void layer(int index, const std::string& prefix, const std::vector<int>& attention_inputs);
  void attention(int index, const std::string& name, const std::vector<int>& inputs);
  void mlp(const std::string& prefix, int inner, std::unique_ptr<Weight>& gate_up,
           std::unique_ptr<Weight>& down);

  void keys_and_values(int index, const std::string& prefix, const std::vector<int>& inputs);

  template <class Handle>
  void defer(Handle& handle, WeightSource source) {
    if (source.precision == Precision::kFp8 && !source.read_bytes)
      source.read_bytes = as_fp8(source.read, source.inputs);
    bytes_ += source.bytes();
    deferred_.emplace_back(
        [this, &handle, source = std::move(source)] { handle = layers_.backend->pack(source); });
  }

  // Returns the matrices' bytes.
  std::size_t pack_all();

 private:
  std::optional<Precision> bytes_to_keep(const std::vector<Part>& parts, int width, bool is_padded);
  // All of a source but its matrix.
  WeightSource without_matrix(const std::vector<Part>& parts, int inputs, bool biased);
  std::optional<CodedMatrix> codes_of(const std::vector<Part>& parts, int width);
  void keep_codes(WeightSource& source, std::optional<CodedMatrix> codes);

  Layers& layers_;
  std::unique_ptr<Tensors> view_;
  std::unique_ptr<Tensors> cut_;
  std::unique_ptr<Tensors> finite_;
  Tensors& tensors_;
  Arena& vectors_;
  Precision precision_;
  std::vector<std::function<void()>> deferred_;
  std::size_t bytes_ = 0;
  bool has_kept_format_ = false;
  bool has_widened_bytes_ = false;
  bool has_widened_codes_ = false;
};

}  // namespace forerun
