#pragma once

#include <optional>
#include <string>
#include <vector>

#include "layers/builder.h"

namespace forerun {

// One of the checkpoint's modules in a fused Linear, such as q_proj in the QKV projection.
struct LinearPart {
  std::string module;
  Slice outputs;
  // If the outputs are a selection or permutation of the module's rows: the number of those rows, and the row
  // for each output.
  int stored_rows = outputs.whole;
  RowOrder stored_row;
};

struct LinearOptions {
  bool bias = false;
  std::optional<Gate> gate;  // the first half of the outputs gates the second, as in SwiGLU
  int groups = 1;            // for a grouped GEMM: the outputs form this many matrices
  bool stays_bf16 = false;   // never quantised, such as a router
  // If the input is several vectors side by side, each padded like a Matrix row: their widths.
  std::vector<int> input_parts;
};

// Reads the parts under `prefix` as one weight.
WeightSource read_linear(WeightLoader& loader, const std::string& prefix,
                         const std::vector<LinearPart>& parts, Slice inputs, const LinearOptions& options);

// y = x W^T + b. Slices declare its tensor parallelism: with split outputs it is column-parallel, and with
// split inputs it is row-parallel and all-reduces its result.
class Linear {
 public:
  Linear(const Builder& b, std::vector<LinearPart> parts, Slice inputs, LinearOptions options = {});
  Linear(const Builder& b, std::string module, Slice outputs, Slice inputs, LinearOptions options = {})
      : Linear(b, {{std::move(module), outputs}}, inputs, std::move(options)) {}
  Linear(const Linear&) = delete;
  Linear& operator=(const Linear&) = delete;

  void operator()(const Forward& f, Matrix in, Output out) const;
  // Stores the result in the first rows of `buffer`, and returns those.
  Matrix operator()(const Forward& f, Matrix in, Matrix buffer) const;

  int cols() const;
  // For a layer whose parts are all fused.
  const Weight& weight() const {
    FORERUN_CHECK(weights_.size() == 1 || !weights_[1]);
    return *weights_[0];
  }

 private:
  std::vector<WeightPtr> weights_;  // the parts are fused into the first, unless their formats differ
  bool all_reduces_;
};

// A table with a row for each token. A quantised copy of a model shares its original's.
class Embedding {
 public:
  // The checkpoint has `stored` rows, which are cut or padded to `vocabulary`.
  Embedding(const Builder& b, const std::string& module, int stored, int vocabulary, int width);
  Embedding(const Embedding&) = delete;
  Embedding& operator=(const Embedding&) = delete;

  // Fills the first rows of `buffer` for the batch's tokens.
  void operator()(const Forward& f, Matrix buffer) const;

 private:
  WeightPtr table_;
};

}  // namespace forerun
