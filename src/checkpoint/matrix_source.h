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

  // kW8A8 or kFp8 if any rows are stored so. `bytes` is set only if all rows can still be read in that
  // format.
  Precision byte_format = Precision::kBf16;
  ByteReader bytes;

  std::optional<CodedMatrix> codes;  // as AWQ, GPTQ, GGUF or MXFP4 store them
  bool has_widened_codes = false;    // some rows had codes, and were joined to rows without

  std::vector<LoraTerm> lora;  // no reader applies these
};

using RowOrder = std::function<int(int row)>;

// A matrix of `count` rows, whose row i is row stored_row(i) of `source`.
MatrixSource select_rows(MatrixSource source, int count, RowOrder stored_row);
MatrixSource slice_rows(MatrixSource source, Slice rows);
// A cut inside a block of FP8 or a group of codes leaves only `values`, and `notify` is told.
MatrixSource slice_cols(MatrixSource source, Slice cols, const Notify& notify);
MatrixSource concat_rows(std::vector<MatrixSource> parts);

// Appends rows of zeros, up to `rows`. Only `values` is left.
MatrixSource pad_rows(MatrixSource source, int rows);
// For inputs that are several vectors side by side, each padded like a Matrix row: inserts the zero columns.
MatrixSource pad_cols(MatrixSource source, const std::vector<int>& widths);

// Drops the quantised readers, so that the matrix is read in bf16.
MatrixSource widened(MatrixSource source);

// Makes every reader refuse a NaN or an infinity, which rounding would otherwise turn into a number.
MatrixSource require_finite(MatrixSource source, const std::string& name);
std::vector<float> require_finite(std::vector<float> values, const std::string& name);

}  // namespace forerun
