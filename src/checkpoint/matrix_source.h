#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "base/notices.h"
#include "ops/operands.h"

namespace forerun {

// One rank's part of a dimension. A plain size converts to the slice that covers all of it.
struct Slice {
  int first;
  int count;
  int whole;

  Slice(int size) : Slice(0, size, size) {}
  Slice(int start, int size, int all) : first(start), count(size), whole(all) {}

  bool is_whole() const { return count == whole; }
  // The same slice in smaller units, such as from heads to their elements.
  Slice operator*(int units) const { return {first * units, count * units, whole * units}; }
};

// A checkpoint's matrix, which is read a few rows at a time when a back end packs it. The functions below
// slice and join matrices without reading them, and keep a quantised format wherever they can.
struct MatrixSource {
  int rows = 0;
  int cols = 0;
  RowReader values;  // in bf16, whatever the stored format is

  // kW8A8 or kFp8 if any rows are stored in 8 bits. `bytes` is set only if all rows have that format.
  Precision byte_format = Precision::kBf16;
  ByteReader bytes;

  std::optional<CodedMatrix> codes;  // as AWQ, GPTQ, GGUF or MXFP4 store them
  bool has_widened_codes = false;    // concat_rows() dropped codes, since not all parts had them

  std::vector<LoraTerm> lora;  // kept apart: the readers return the base weights
};

// A matrix whose rows of `cols` are rounded from `values`.
MatrixSource matrix_from_floats(std::vector<float> values, int cols);

using RowOrder = std::function<int(int row)>;

// A matrix of `count` rows, whose row i is row stored_row(i) of `source`.
MatrixSource select_rows(MatrixSource source, int count, RowOrder stored_row);
MatrixSource slice_rows(MatrixSource source, Slice rows);
// A cut inside an FP8 block or a quantisation group widens the matrix to bf16, with a notice.
MatrixSource slice_cols(MatrixSource source, Slice cols, const Notify& notify);
MatrixSource concat_rows(std::vector<MatrixSource> parts);
// Transposes each run of `rows` rows, which is one matrix of a stack. FP8 is kept, and must have square
// blocks. Other formats are widened to bf16.
MatrixSource transpose_each(MatrixSource source, int rows);

// Appends rows of zeros, up to `rows`, and widens the matrix to bf16.
MatrixSource pad_rows(MatrixSource source, int rows);
// Inserts zero columns for an input that concatenates vectors of these widths, each padded like a Matrix row.
MatrixSource pad_cols(MatrixSource source, const std::vector<int>& widths);

// Drops the quantised readers, so that the matrix is read in bf16.
MatrixSource widened(MatrixSource source);

// Makes every reader refuse a NaN or an infinity, which rounding would otherwise turn into a number.
MatrixSource require_finite(MatrixSource source, const std::string& name);
std::vector<float> require_finite(std::vector<float> values, const std::string& name);

}  // namespace forerun
