// NVFP4: FP4 (E2M1) values, two to a byte with the first in the low nibble. Each 16 inputs have a scale in
// FP8, and the whole matrix has one in fp32.
//
//                       values          FP8 scales     the matrix's scale
//   ModelOpt            weight          weight_scale   weight_scale_2, a factor
//   compressed-tensors  weight_packed   weight_scale   weight_global_scale, a divisor
#include <array>
#include <cmath>

#include "base/fail.h"
#include "base/fp8.h"
#include "checkpoint/stored_files.h"

namespace forerun {
namespace {

struct Nvfp4Reader {
  const Checkpoint& checkpoint;
  const StoredTensor& pairs;
  const StoredTensor& scales;
  std::size_t cols;
  float matrix_scale;

  void operator()(int first, int count, CodeRows out) const {
    static_assert(kNvfp4.span == kLeastSpan);
    static const std::array<float, 256> fp8_values = [] {
      std::array<float, 256> values{};
      for (int byte = 0; byte < 256; ++byte) values[byte] = fp8_to_float(byte);
      return values;
    }();
    const std::vector<std::uint8_t> own_pairs = checkpoint.rows(pairs, first, count, cols / 2);
    for (std::size_t i = 0; i < own_pairs.size(); ++i) {
      out.codes[2 * i] = kTwiceE2M1[own_pairs[i] & 15];
      out.codes[2 * i + 1] = kTwiceE2M1[own_pairs[i] >> 4];
    }
    const std::vector<std::uint8_t> own_scales = checkpoint.rows(scales, first, count, cols / kNvfp4.span);
    for (std::size_t i = 0; i < own_scales.size(); ++i) {
      out.steps[i] = fp8_values[own_scales[i]] * matrix_scale / 2;  // the codes stand for twice the values
      out.lows[i] = static_cast<float>(-kNvfp4.zero) * out.steps[i];
    }
  }
};

}  // namespace

bool is_nvfp4(const StoredFiles& files, const std::string& name) {
  return files.has(name + "_scale_2") || files.has(name + "_global_scale");
}

MatrixSource open_nvfp4_matrix(StoredFiles& files, const std::string& name, MatrixShape shape,
                               const Notify& notify) {
  const int rows = shape.rows;
  const int cols = shape.cols;
  if (shape.stacked > 0)
    fail(
        "{}: {}{} has all experts in one NVFP4 tensor, which is not supported; use a copy with a tensor for "
        "each",
        files.folder, files.prefix, name);
  if (cols % kNvfp4.span != 0)
    fail(
        "{}: {}{} is in NVFP4, but config.json gives it {} inputs, which is no multiple of {}; fetch both "
        "again",
        files.folder, files.prefix, name, cols, kNvfp4.span);
  const bool is_modelopt = files.has(name + "_scale_2");
  const std::string scale_name = name + (is_modelopt ? "_scale_2" : "_global_scale");
  const bool is_scalar = files.find(scale_name)->shape.empty();
  const float scale = (is_scalar ? files.array(scale_name, {}) : files.vector(scale_name, 1))[0];
  if (!std::isfinite(scale) || (scale == 0 && !is_modelopt))
    fail("{}: {}{} is {}; the weights are damaged, so fetch or convert them again", files.folder,
         files.prefix, scale_name, scale);
  const CodeReader read = Nvfp4Reader{
      files.checkpoint, files.take(is_modelopt ? name : name + "_packed", {rows, cols / 2}, {"U8"}),
      files.take(name + "_scale", {rows, cols / kNvfp4.span}, {"F8_E4M3"}), static_cast<std::size_t>(cols),
      is_modelopt ? scale : 1 / scale};
  for (const char* unused : {"input_scale", "input_global_scale"}) {
    if (!files.has(module_of(name) + unused)) continue;
    files.mark_taken(module_of(name) + unused);
    notify("activations are not rounded to FP4, so the checkpoint's scales for them are not used");
  }
  return {.rows = rows, .cols = cols, .values = widened(read, cols), .codes = {{kNvfp4, read}}};
}

}  // namespace forerun
