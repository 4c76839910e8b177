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

  // A part that a checkpoint has fused with others: the module has `rows` rows, and this part's start at
  // `first`.
  static LinearPart within(std::string module, Slice outputs, int first, int rows,
                           const RowOrder& order = {}) {
    return {std::move(module), outputs, rows,
            [first, order](int row) { return first + (order ? order(row) : row); }};
  }
};

struct LinearOptions {
  bool bias = false;
  std::optional<Gate> gate;  // the first half of the outputs gates the second, as in SwiGLU
  int groups = 1;            // for a grouped GEMM: the outputs form this many matrices
  bool stays_bf16 = false;   // never quantised, such as a router
  // If the input is several vectors side by side, each padded like a Matrix row: their widths.
  std::vector<int> input_parts;
  // The last `bf16_parts` parts are never quantised. Their outputs start at the next multiple of kStrideUnit.
  int bf16_parts = 0;
  // Each part's outputs start at a multiple of kStrideUnit, and parts in different formats are never fused.
  bool has_separable_parts = false;
};

bool have_one_format(const MatrixSource& a, const MatrixSource& b);

// The rows of a linear layer before they are given a format: one part's, or those of several in order.
struct LinearRows {
  std::vector<MatrixSource> matrices;
  std::vector<float> bias;

  void append(LinearRows more);
  WeightSource fuse(WeightLoader& loader, const LinearOptions& options) &&;
};

LinearRows read_parts(WeightLoader& loader, const std::string& prefix, const std::vector<LinearPart>& parts,
                      Slice inputs, bool has_bias);

// Reads the parts under `prefix` as one weight.
inline WeightSource read_linear(WeightLoader& loader, const std::string& prefix,
                                const std::vector<LinearPart>& parts, Slice inputs,
                                const LinearOptions& options) {
  return read_parts(loader, prefix, parts, inputs, options.bias).fuse(loader, options);
}

// y = x W^T + b. Slices declare its tensor parallelism: with split outputs it is column-parallel, and with
// split inputs it is row-parallel and all-reduces its result.
class Linear {
 public:
  Linear(const Builder& b, std::vector<LinearPart> parts, Slice inputs, LinearOptions options = {});
  Linear(const Builder& b, std::string module, Slice outputs, Slice inputs, LinearOptions options = {})
      : Linear(b, {{std::move(module), outputs}}, inputs, std::move(options)) {}
  Linear(const Linear&) = delete;
  Linear& operator=(const Linear&) = delete;

  void operator()(const Forward& f, const LinearInput& in, Output out) const;
  // Stores the result in the first rows of `buffer`, and returns those.
  Matrix operator()(const Forward& f, const LinearInput& in, Matrix buffer) const;

  int cols() const;
  // For a layer whose parts are all fused.
  const Weight& weight() const {
    FORERUN_CHECK(weights_[0]->cols == cols());
    return *weights_[0];
  }

 private:
  void load(WeightLoader& loader, const std::string& prefix, const std::vector<LinearPart>& parts,
            Slice inputs, const LinearOptions& options);

  // By part. A part that is fused into the weight before it has none. Each weight's outputs start at a
  // multiple of kStrideUnit.
  std::vector<WeightPtr> weights_;
  bool all_reduces_;
};

// A table with a row for each token. A quantised copy of a model shares its original's.
class Embedding {
 public:
  // The checkpoint has `stored` rows, which are cut or padded to `vocabulary`.
  Embedding(const Builder& b, const std::string& module, int stored, int vocabulary, Slice width);
  Embedding(const Embedding&) = delete;
  Embedding& operator=(const Embedding&) = delete;

  // Fills the first rows of `buffer` for the batch's tokens.
  void operator()(const Forward& f, Matrix buffer) const;

 private:
  WeightPtr table_;
};

}  // namespace forerun
