#include "layers/weight_loader.h"

#include <utility>

#include "backend/quantize.h"
#include "base/fail.h"

namespace forerun {

WeightLoader::WeightLoader(Backend& backend, Tensors& tensors, Arena& vectors, WeightOptions options)
    : backend_(backend), tensors_(tensors), vectors_(vectors), options_(std::move(options)) {
  options_.notify = each_once(options_.notify);
}

std::vector<float> WeightLoader::floats(const std::string& name, int size) const {
  return require_finite(tensors_.vector(name, size), name);
}

std::vector<float> WeightLoader::array(const std::string& name,
                                       const std::vector<std::int64_t>& shape) const {
  return require_finite(tensors_.array(name, shape), name);
}

const float* WeightLoader::vector(const std::string& name, Slice slice) const {
  const std::vector<float> all = floats(name, slice.whole);
  return upload(std::vector(all.begin() + slice.first, all.begin() + slice.first + slice.count)).data;
}

MatrixSource WeightLoader::matrix(const std::string& name, int rows, Slice cols, int stacked) const {
  return require_finite(slice_cols(tensors_.matrix(name, {rows, cols.whole, stacked}), cols, options_.notify),
                        name);
}

MatrixSource WeightLoader::table(const std::string& module, int stored, int wanted, Slice width) const {
  MatrixSource all = matrix(module + ".weight", stored, width);
  return wanted > stored ? pad_rows(std::move(all), wanted) : slice_rows(std::move(all), {0, wanted, stored});
}

WeightSource WeightLoader::as_bf16(MatrixSource matrix) {
  return {.outputs = matrix.rows,
          .inputs = matrix.cols,
          .read = std::move(matrix.values),
          .lora = std::move(matrix.lora)};
}

WeightSource WeightLoader::as_precision(MatrixSource matrix, Precision precision) {
  if (matrix.has_widened_codes && precision == Precision::kBf16)
    options_.notify(
        "quantised matrices that run as one with an unquantised one are widened to bf16, which takes more "
        "memory");
  std::optional<CodedMatrix> codes = std::move(matrix.codes);
  WeightSource source = as_bf16(std::move(matrix));
  source.precision = precision;
  if (!codes || precision == Precision::kFp8 || codes->format.bits > bits_in(precision)) return source;
  has_kept_format_ = true;
  CodeFormat& format = codes->format;
  const bool is_int4 = format.bits == 4 && format.span == kGroupInputs && format.table == nullptr &&
                       source.inputs % kGroupInputs == 0;
  if (!is_int4) format.span = std::min(format.span, 32);
  source.precision = is_int4 ? Precision::kInt4 : Precision::kCodes;
  source.codes = std::move(*codes);
  return source;
}

WeightSource WeightLoader::as_linear(MatrixSource matrix) {
  const Precision stored = matrix.byte_format;
  if (stored == Precision::kBf16 || (precision() != Precision::kBf16 && precision() != stored))
    return as_precision(std::move(matrix), precision());
  if (!matrix.bytes || options_.widens_bytes || (stored == Precision::kFp8 && !backend_.traits().has_fp8)) {
    if (precision() == Precision::kBf16)
      options_.notify(
          "8-bit weights are widened to bf16, which takes twice their memory, and their inputs are not "
          "rounded");
    return as_precision(std::move(matrix), precision());
  }
  has_kept_format_ = true;
  return {.outputs = matrix.rows,
          .inputs = matrix.cols,
          .precision = stored,
          .read_bytes = std::move(matrix.bytes),
          .lora = std::move(matrix.lora)};
}

WeightSource WeightLoader::as_table(MatrixSource matrix, std::optional<Precision> precision) {
  const Precision usual = options_.precision == Precision::kFp8 ? Precision::kInt8 : options_.precision;
  return as_precision(std::move(matrix), precision.value_or(usual));
}

void WeightLoader::pack_later(WeightPtr& handle, WeightSource source, WeightKind kind) {
  if (source.precision == Precision::kFp8 && !source.read_bytes)
    source.read_bytes = as_fp8(source.read, source.inputs);
  source.has_many_rows = options_.has_many_rows;
  pending_.push_back({&handle, std::move(source), kind, layer_});
}

std::vector<PendingWeight> WeightLoader::refittable() const {
  std::vector<PendingWeight> weights;
  for (const PendingWeight& weight : pending_) {
    const WeightSource& source = weight.source;
    if (options_.may_refit && source.precision == Precision::kInt4 && !source.codes.read &&
        source.inputs % kGroupInputs == 0)
      weights.push_back(weight);
  }
  return weights;
}

PackedBytes WeightLoader::pack_all(Ranks* ranks) {
  tensors_.check_unused();
  std::size_t own = 0;
  for (const PendingWeight& weight : pending_)
    own += weight.source.placement != Placement::kHost ? backend_.packed_bytes(weight.source) : 0;
  // Ranks with unequal shards must reach the same verdict.
  const std::size_t bytes = ranks != nullptr ? ranks->max_over_ranks(own) : own;
  if (const std::size_t free = ranks != nullptr ? ranks->free_memory() : backend_.free_memory();
      bytes > free) {
    fail(
        "not enough memory: the weights take {}, and {} is free on the device \"{}\"; free some or use a "
        "smaller model",
        format_bytes(static_cast<double>(bytes)), format_bytes(static_cast<double>(free)),
        backend_.traits().name);
  }
  // A source's readers may hold much memory, so each goes as soon as it is packed, unless refittable() has
  // copied it.
  PackedBytes packed;
  for (PendingWeight& pending : pending_) {
    const Weight& weight = *(*pending.handle = backend_.pack(std::exchange(pending.source, {})));
    packed.add(weight.bytes, weight.placement == Placement::kHost);
  }
  return packed;
}

}  // namespace forerun
