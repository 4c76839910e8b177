#include "backend/cuda/packer.cuh"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <vector>

#include "backend/cuda/low_bit_packer.cuh"
#include "backend/cuda/pack_tiles.cuh"

namespace forerun::cuda {
namespace {

constexpr int kMaxLanes = 16;  // upload threads; this many saturate the bus
constexpr std::size_t kLaneBytes = 4 << 20;
// Widening lengthens a matmul's latency, which a smaller weight does not win back.
constexpr std::int64_t kLeastTwelveBitWeights = 1 << 23;
// Each spilled slice stalls a warp, so a weight with more than one in this many stays in 16 bits.
constexpr int kSlicesPerSpill = 256;

// Whether a few rows have so many zeros that the weight is likely to spill too often, as when it is pruned or
// widened from 8 bits. A row of only zeros does not count.
bool looks_sparse(const WeightSource& source) {
  constexpr int kWeightsPerZero = 350;  // at this rate, one slice in kSlicesPerSpill has over 8 exceptions
  const int rows = std::min(source.outputs, 16);
  std::vector<Bf16> sample(std::size_t{1} * rows * source.inputs);
  source.read((source.outputs - rows) / 2, rows, sample.data());
  std::int64_t zeros = 0;
  for (auto row = sample.begin(); row != sample.end(); row += source.inputs)
    zeros += std::count_if(row, row + source.inputs, [](Bf16 weight) { return to_float(weight) == 0; }) %
             source.inputs;
  return zeros * kWeightsPerZero > std::ssize(sample);
}

// The number of strips of all groups.
int strips_of(const WeightTiles& weight) { return weight.groups * weight.strips(); }

std::size_t slices_of(const WeightTiles& weight) {
  return std::size_t{kTileWarps} * strips_of(weight) * weight.view().depth_tiles;
}

void read_codes(const WeightSource& source, int first, int count, char* codes, float* grids) {
  CodeBuffer buffer(std::size_t{1} * count * source.inputs);
  CodeRows rows = buffer.rows();
  rows.codes = reinterpret_cast<std::uint8_t*>(codes);
  source.codes.read(first, count, rows);
  for (int input = 0; input < count * source.inputs; input += kLeastSpan) {
    const CodeRows::Grid grid = rows.grid_at(input);
    std::memcpy(grids++, &grid, sizeof grid);
  }
}

// Calls read(half, first, count) for a strip's rows: those of the gate, and then those of the up projection.
void for_each_half(const WeightSource& source, int strips, int index, auto read) {
  const int halves = source.gated ? 2 : 1;
  const int first_col = index % strips * (kTileCols / halves);
  for (int half = 0; half < halves; ++half)
    read(half, index / strips * source.outputs + half * source.cols() + first_col,
         std::min(kTileCols / halves, source.cols() - first_col));
}

void read_strip(const WeightSource& source, int strips, int index, Stored stored) {
  for_each_half(source, strips, index, [&](int half, int first, int count) {
    if (half == 0 && count * (source.gated ? 2 : 1) < kTileCols) std::memset(stored.data, 0, stored.bytes());
    if (source.codes.read) return read_codes(source, first, count, stored.row(half), stored.scales(half));
    keeps_bytes(source.precision)
        ? source.read_bytes(first, count, reinterpret_cast<std::uint8_t*>(stored.row(half)),
                            stored.scales(half))
        : source.read(first, count, reinterpret_cast<Bf16*>(stored.row(half)));
  });
}

bool has_low_bits(const WeightSource& source) {
  return source.precision == Precision::kCodes && source.codes.format.is_low_bit();
}

// Whether a gate and its up projection are packed apart, because one format for both would widen a low-bit
// one. With a LoRA they stay fused, and are widened, since its matrices span both.
bool has_halves(const WeightSource& source) {
  return source.precision == Precision::kCodes && source.gated && source.lora.empty() &&
         !has_low_bits(source) &&
         (source.format_of_half(0).is_low_bit() || source.format_of_half(1).is_low_bit());
}

WeightSource half_of(const WeightSource& source, int half) {
  const int cols = source.cols();
  const auto row_of = [=](int row) { return (row / cols * 2 + half) * cols + row % cols; };
  WeightSource own{
      .outputs = cols, .inputs = source.inputs, .precision = Precision::kCodes, .groups = source.groups};
  own.codes = {source.format_of_half(half), [=, &source](int first, int count, CodeRows rows) {
                 source.codes.read(row_of(first), count, rows);
               }};
  for (int row = 0; row < std::ssize(source.bias) / 2; ++row) own.bias.push_back(source.bias[row_of(row)]);
  return own;
}

bool has_one_scale_per_output(Stored stored) {
  for (int col = 0; col < kTileCols; ++col) {
    const float* scales = stored.scales(col);
    if (!std::equal(scales + 1, scales + stored.row_scales, scales)) return false;
  }
  return true;
}

std::vector<float> bias_of(const WeightSource& source, int strips) {
  std::vector<float> bias(source.bias.empty() ? 0 : source.groups * strips * kTileCols);
  for (int i = 0; i < std::ssize(source.bias); ++i) {
    const int own = i % source.outputs;
    bias[i / source.outputs * strips * kTileCols +
         (source.gated ? own % source.cols() * 2 + own / source.cols() : own)] = source.bias[i];
  }
  return bias;
}

}  // namespace

Packer::Packer(int threads, int device, TwelveBits twelve_bits)
    : pool_(std::min(threads, kMaxLanes)), twelve_bits_(twelve_bits) {
  for (int i = 0; i < pool_.size(); ++i) lanes_.emplace_back(device);
  spill_count_ = allocate_device(sizeof(unsigned));
}

void Packer::Lane::reserve(std::size_t wanted) {
  stream.make_current();
  if (wanted <= bytes) return;
  pinned = allocate_pinned(wanted);
  staged = allocate_device(wanted);
  bytes = wanted;
}

bool Packer::tries_twelve_bits(const WeightSource& source) const {
  if (source.precision != Precision::kBf16 || twelve_bits_ == TwelveBits::kNever) return false;
  const bool is_large =
      std::int64_t{source.groups} * source.outputs * source.inputs >= kLeastTwelveBitWeights;
  return twelve_bits_ == TwelveBits::kAlways ||
         (lanes_[0].stream.is_hopper() && is_large && !looks_sparse(source));
}

std::size_t Packer::packed_bytes(const WeightSource& source) const {
  if (has_halves(source)) return packed_bytes(half_of(source, 0)) + packed_bytes(half_of(source, 1));
  if (has_low_bits(source)) {
    const std::size_t slices =
        std::size_t{1} * source.groups * ceil_div(source.outputs, 16) * (source.inputs / kLineBytes);
    return source.lora_bytes() + slices * LowBitPacker(source.codes.format).layout().slice_bytes();
  }
  if (!tries_twelve_bits(source)) return source.bytes();
  return source.lora_bytes() + source.base_bytes() * tile_bytes_of(Format::kTwelveBits) / kOperandBytes;
}

std::unique_ptr<WeightTiles> Packer::pack(const WeightSource& source) {
  lanes_[0].stream.make_current();
  auto weight = std::make_unique<WeightTiles>(source);
  if (has_halves(source)) {
    for (int half = 0; half < 2; ++half) weight->halves[half] = pack(half_of(source, half));
    weight->bytes = packed_bytes(source);
    return weight;
  }
  if (source.precision == Precision::kCodes) weight->codes_ = CodeLayout::of(source.codes.format);
  const Format plain = weight->codes_.has_floats ? Format::kFloat4 : format_of(source.precision);
  if (keeps_bytes(source.precision))
    weight->scales_ = allocate_device(sizeof(float) * strips_of(*weight) * kTileCols);
  weight->bias_ = copy_to_device(bias_of(source, weight->strips()));
  if (!source.lora.empty()) {
    const StackedLora lora(source);
    weight->lora_a_ = copy_to_device(lora.a);
    weight->lora_b_ = copy_to_device(lora.b);
    weight->lora_gains_ = copy_to_device(lora.gains);
    weight->lora_ = {lora.rank,
                     lora.inputs,
                     weight->cols,
                     static_cast<const Bf16*>(weight->lora_a_.get()),
                     static_cast<const Bf16*>(weight->lora_b_.get()),
                     static_cast<const float*>(weight->lora_gains_.get())};
  }
  if (has_low_bits(source)) {
    upload_low_bits(source, *weight);
    weight->bytes = packed_bytes(source);
  } else if (tries_twelve_bits(source) && upload_tiles(source, Format::kTwelveBits, *weight)) {
    weight->bytes = packed_bytes(source);
  } else {
    upload_tiles(source, plain, *weight);
  }
  return weight;
}

void Packer::upload_low_bits(const WeightSource& source, WeightTiles& weight) {
  const LowBitPacker packer(source.codes.format);
  weight.format_ = Format::kLowBits;
  weight.grid_ = copy_to_device(packer.grid());
  weight.codes_.low_bits = packer.layout();
  weight.codes_.low_bits.grid = static_cast<const std::uint32_t*>(weight.grid_.get());
  const std::size_t strip_bytes = std::size_t{1} * weight.view().depth_tiles * weight.view().tile_bytes();
  weight.tiles_ = allocate_device(strips_of(weight) * strip_bytes);
  check(cudaStreamSynchronize(nullptr), "to upload weights");
  pool_.for_each(strips_of(weight), [&](int index, int thread) {
    Lane& lane = lanes_[thread];
    lane.reserve(std::max(strip_bytes, kLaneBytes));
    auto* strip = static_cast<char*>(std::memset(lane.pinned.get(), 0, strip_bytes));
    CodeBuffer buffer(source.inputs);
    for_each_half(source, weight.strips(), index, [&](int half, int first, int count) {
      for (int i = 0; i < count; ++i) {
        source.codes.read(first + i, 1, buffer.rows());
        packer.pack_row(buffer.rows(), source.inputs, source.gated ? 2 * i + half : i, strip);
      }
    });
    check(cudaMemcpyAsync(static_cast<char*>(weight.tiles_.get()) + index * strip_bytes, strip, strip_bytes,
                          cudaMemcpyHostToDevice, lane.stream.handle()),
          "to upload weights");
    check(cudaStreamSynchronize(lane.stream.handle()), "to upload weights");
  });
}

bool Packer::upload_tiles(const WeightSource& source, Format format, WeightTiles& weight) {
  weight.format_ = format;
  weight.tiles_ = {};
  const int strips = strips_of(weight);
  const std::size_t bytes = slices_of(weight) * weight.view().tile_bytes() / kTileWarps;
  const bool may_spill = format == Format::kTwelveBits;
  SpillArea spills{.capacity = may_spill ? static_cast<unsigned>(slices_of(weight) / kSlicesPerSpill + 2) : 0,
                   .count = static_cast<unsigned*>(spill_count_.get())};
  weight.tiles_ = allocate_device(bytes + spills.capacity * sizeof(SpilledSlice));
  spills.slices = reinterpret_cast<SpilledSlice*>(static_cast<char*>(weight.tiles_.get()) + bytes);
  check(cudaMemset(spills.count, 0, sizeof(unsigned)), "to upload weights");
  check(cudaStreamSynchronize(nullptr), "to upload weights");

  const bool has_bytes = keeps_bytes(source.precision);
  const Stored shape{.inputs = source.inputs,
                     .row_bytes = source.inputs * (has_bytes || source.codes.read ? 1 : 2),
                     .row_scales = source.codes.read ? source.inputs / kLeastSpan
                                   : has_bytes       ? scales_in_row(source.precision, source.inputs)
                                                     : 0,
                     .gated = source.gated};
  const int together =
      std::max(std::min(static_cast<int>(kLaneBytes / shape.bytes()), strips / pool_.size()), 1);
  std::atomic<bool> scales_by_output =
      source.precision == Precision::kFp8 && weight.view().depth_tiles <= kMaxSegments * kMaxFp8Tiles;
  pool_.for_each(ceil_div(strips, together), [&](int item, int thread) {
    Lane& lane = lanes_[thread];
    lane.reserve(std::max(shape.bytes(), kLaneBytes));
    PackArgs args{shape, weight.view(), item * together, static_cast<float*>(weight.scales_.get()), spills};
    const int count = std::min(together, strips - args.first_strip);
    args.stored.data = static_cast<char*>(lane.pinned.get());
    for (int i = 0; i < count; ++i) {
      read_strip(source, weight.strips(), args.first_strip + i, args.stored.strip(i));
      if (scales_by_output && !has_one_scale_per_output(args.stored.strip(i))) scales_by_output = false;
    }
    args.stored.data = static_cast<char*>(lane.staged.get());
    lane.stream.enter(Part::kBetween);
    check(cudaMemcpyAsync(args.stored.data, lane.pinned.get(), count * shape.bytes(), cudaMemcpyHostToDevice,
                          lane.stream.handle()),
          "to upload weights");
    pack_tiles(lane.stream, args, count);
    check(cudaStreamSynchronize(lane.stream.handle()), "to upload weights");
  });
  if (scales_by_output) weight.format_ = Format::kFp8ByOutput;
  unsigned spilled = 0;
  check(cudaMemcpy(&spilled, spills.count, sizeof spilled, cudaMemcpyDeviceToHost), "to upload weights");
  return spilled <= spills.capacity;
}

}  // namespace forerun::cuda
