#include <algorithm>
#include <array>
#include <cmath>

#include "base/fail.h"
#include "base/fp8.h"
#include "checkpoint/stored_files.h"

namespace forerun {
namespace {

struct ScaledMatrix {
  const Checkpoint& checkpoint;
  const StoredTensor& tensor;
  int rows;  // of each stacked matrix
  int cols;
  bool is_fp8 = tensor.dtype != "I8";
  int block_rows = 1;  // a block of weights shares one scale
  int block_cols = cols;
  std::vector<float> scales;

  float scale_at(int row, int col) const {
    const int block = row / rows * ceil_div(rows, block_rows) + row % rows / block_rows;
    return scales[block * ceil_div(cols, block_cols) + col / block_cols];
  }
  void read(int first, int count, std::uint8_t* out) const {
    checkpoint.read(tensor, std::size_t{1} * first * cols,
                    std::as_writable_bytes(std::span(out, std::size_t{1} * count * cols)));
  }
};

std::array<float, 256> values_of_bytes(bool is_fp8) {
  std::array<float, 256> values{};
  for (int byte = 0; byte < 256; ++byte)
    values[byte] = is_fp8 ? fp8_to_float(byte) : static_cast<float>(static_cast<std::int8_t>(byte));
  return values;
}

void read_scales(StoredFiles& files, const std::string& name, ScaledMatrix& matrix) {
  using Shape = std::vector<std::int64_t>;
  Shape shape = files.find(name)->shape;
  const std::int64_t down = ceil_div(matrix.rows, kFp8Inputs);
  const std::int64_t across = ceil_div(matrix.cols, kFp8Inputs);
  if (std::ranges::count(shape, 1) == std::ssize(shape)) {
    matrix.block_rows = matrix.rows;
  } else if (matrix.is_fp8 && (shape == Shape{down, across} ||
                               shape == Shape{down, 1, across, 1})) {  // the second is ModelOpt's
    matrix.block_rows = matrix.block_cols = kFp8Inputs;
  } else if (shape != Shape{matrix.rows}) {
    shape = {matrix.rows, 1};
  }
  if (files.find(name)->dtype != "F8_E8M0") {
    matrix.scales = files.array(name, shape);
    return;
  }
  for (const std::uint8_t exponent : files.checkpoint.all<std::uint8_t>(files.take(name, shape, {"F8_E8M0"})))
    matrix.scales.push_back(std::ldexp(1.0F, exponent - 127));
}

void require_zeros(StoredFiles& files, const std::string& name) {
  const StoredTensor* tensor = files.find(name);
  if (tensor == nullptr) return;
  if (!files.is_zero(*tensor))
    fail("{}: {}{} is not zero, and only symmetric weights are supported; use a copy that has such",
         files.folder, files.prefix, name);
  files.mark_taken(name);
}

RowReader dequantizing_reader(const ScaledMatrix& matrix) {
  return [matrix](int first, int count, Bf16* out) {
    static const std::array tables{values_of_bytes(false), values_of_bytes(true)};
    const std::array<float, 256>& table = tables[matrix.is_fp8 ? 1 : 0];
    std::vector<std::uint8_t> bytes(std::size_t{1} * count * matrix.cols);
    matrix.read(first, count, bytes.data());
    const std::uint8_t* byte = bytes.data();
    for (int row = first; row < first + count; ++row) {
      for (int start = 0; start < matrix.cols; start += matrix.block_cols) {
        const float scale = matrix.scale_at(row, start);
        const int end = std::min(start + matrix.block_cols, matrix.cols);
        for (int col = start; col < end; ++col) *out++ = to_bf16(scale * table[*byte++]);
      }
    }
  };
}

ByteReader byte_reader(const ScaledMatrix& matrix) {
  return [matrix](int first, int count, std::uint8_t* out, float* scales) {
    matrix.read(first, count, out);
    for (int row = first; row < first + count; ++row) {
      for (int col = 0; col < matrix.cols; col += matrix.is_fp8 ? kFp8Inputs : matrix.cols)
        *scales++ = matrix.scale_at(row, col);
    }
  };
}

// The name of a matrix's scales. Empty if it has none.
std::string scales_name(const StoredFiles& files, const std::string& name) {
  for (const std::string& scales : {name + "_scale", name + "_scale_inv", module_of(name) + "scale"}) {
    if (files.has(scales)) return scales;
  }
  // The shards of Qwen4's n-gram table share one scale.
  const std::size_t shard = name.rfind(".shard_");
  if (shard == std::string::npos) return "";
  const std::string shared = name.substr(0, shard) + ".weight_scale";
  return files.has(shared) ? shared : "";
}

}  // namespace

bool is_scaled(const StoredFiles& files, const std::string& name) {
  return files.has(name) && (!scales_name(files, name).empty() || files.has(module_of(name) + "deq_scale"));
}

MatrixSource open_stacked_fp8(StoredFiles& files, const std::string& name, MatrixShape shape) {
  const auto [rows, cols, stacked] = shape;
  ScaledMatrix matrix{files.checkpoint, files.take(name, shape.dims(), {"F8_E4M3"}), rows, cols};
  matrix.block_rows = matrix.block_cols = kFp8Inputs;
  matrix.scales =
      files.array(name + "_scale_inv", {stacked, ceil_div(rows, kFp8Inputs), ceil_div(cols, kFp8Inputs)});
  return {shape.all_rows(), cols, dequantizing_reader(matrix), Precision::kFp8, byte_reader(matrix)};
}

MatrixSource open_scaled_matrix(StoredFiles& files, const std::string& name, int rows, int cols,
                                const Notify& notify) {
  ScaledMatrix matrix{files.checkpoint, files.take(name, {rows, cols}, {"F8_E4M3", "I8"}), rows, cols};
  const std::string module = module_of(name);
  if (const std::string scales = scales_name(files, name); !scales.empty()) {
    read_scales(files, scales, matrix);
  } else {  // ModelSlim's static W8A8 stores only weight scale * input scale
    read_scales(files, module + "deq_scale", matrix);
    const float input_scale = files.vector(module + "input_scale", 1)[0];
    for (float& scale : matrix.scales) scale /= input_scale;
  }
  for (const char* suffix : {"_offset", "_zero_point"}) require_zeros(files, name + suffix);
  for (const char* unused :
       {"input_scale", "activation_scale", "input_zero_point", "input_offset", "deq_scale", "quant_bias"}) {
    if (!files.has(module + unused)) continue;
    files.mark_taken(module + unused);
    notify("the checkpoint's fixed scales for activations are not used");
  }
  return {rows, cols, dequantizing_reader(matrix), matrix.is_fp8 ? Precision::kFp8 : Precision::kW8A8,
          byte_reader(matrix)};
}

}  // namespace forerun
