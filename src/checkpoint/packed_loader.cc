#include "checkpoint/packed_loader.h"

#include <algorithm>

#include "base/fail.h"

namespace forerun {
namespace {

// Layers may differ in their bits and group size, so both are inferred from the tensors' shapes.
PackedLayout layout_of(const Quantization& quantization, const StoredTensor* words,
                       const StoredTensor* scales, MatrixShape shape) {
  const int cols = shape.cols;
  PackedLayout layout{quantization.packing, shape.all_rows(), cols, 8, cols, shape.stacked};
  if (layout.packing == Packing::kAwq || words == nullptr || words->shape != layout.words_shape())
    layout.bits = 4;
  std::vector<int> sizes = quantization.group_sizes;
  sizes.push_back(cols);
  for (const int size : sizes) {
    layout.group_size = std::min(size, cols);
    if (scales != nullptr && scales->shape == layout.scales_shape()) return layout;
  }
  layout.group_size = std::min(sizes[0], cols);
  return layout;
}

// The g_idx tensor of a desc_act checkpoint. Null if each group is a run of consecutive inputs.
const StoredTensor* activation_order(StoredFiles& files, const std::string& name,
                                     const PackedLayout& layout) {
  if (!files.has(name)) return nullptr;
  const StoredTensor& tensor = files.take(name, {layout.cols}, {"I32"});
  const auto groups = files.checkpoint.all<std::int32_t>(tensor);
  if (std::ranges::count(groups, -1) == layout.cols) return nullptr;  // unused, in compressed-tensors
  bool are_runs = true;
  for (int col = 0; col < layout.cols; ++col) {
    if (groups[col] < 0 || groups[col] >= layout.groups())
      fail("{}: {}{} names group {}, but there are {}; fetch the weights again", files.folder, files.prefix,
           name, groups[col], layout.groups());
    are_runs &= groups[col] == col / layout.group_size;
  }
  return are_runs ? nullptr : &tensor;
}

}  // namespace

bool is_packed(const StoredFiles& files, const std::string& name) {
  return !files.has(name) && (files.has(name + "_packed") ||
                              (name.ends_with(".weight") && files.has(module_of(name) + "qweight")));
}

MatrixSource PackedLoader::open(StoredFiles& files, const std::string& name, MatrixShape shape,
                                const Notify& notify) {
  if (quantization_.packing == Packing::kNone) quantization_ = quantization_in(files.folder);
  if (quantization_.packing == Packing::kNone)
    fail("{}: {} is packed, but config.json has no quantization_config that says how; fetch it again",
         files.folder, name);
  const bool is_compressed = quantization_.packing == Packing::kCompressed;
  const auto part = [&](const char* usual, const char* compressed) {
    return is_compressed ? name + compressed : module_of(name) + usual;
  };
  const std::string words = part("qweight", "_packed");
  const std::string scales = part("scales", "_scale");
  const std::string zeros = part("qzeros", "_zero_point");
  PackedMatrix matrix{layout_of(quantization_, files.find(words), files.find(scales), shape),
                      &files.checkpoint};
  matrix.words = &files.take(words, matrix.words_shape(), {"I32"});
  matrix.scales = &files.take(scales, matrix.scales_shape());
  if (!is_compressed || files.has(zeros)) matrix.zeros = &files.take(zeros, matrix.zeros_shape(), {"I32"});
  if (shape.stacked == 0 && files.has(name + "_shape")) files.take(name + "_shape", {2}, {"I32", "I64"});
  files.mark_taken(name + "_shape");
  matrix.order = activation_order(files, part("g_idx", "_g_idx"), matrix);
  matrix.loaded = loaded_.add([matrix] { return matrix.load(); });
  MatrixSource source{
      .rows = matrix.rows, .cols = matrix.cols, .values = matrix.values(), .codes = matrix.coded()};
  if (!source.codes) {
    notify(fmt::format("packed weights whose inputs or groups are no multiple of {} are widened to bf16",
                       kLeastSpan));
  } else if (matrix.order != nullptr) {
    notify(
        "weights in activation order are rounded again to 8 bits; a copy without desc_act or actorder "
        "keeps its own codes");
  }
  return source;
}

}  // namespace forerun
