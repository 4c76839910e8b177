#include "backend/cuda/packer.cuh"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <vector>

#include "backend/code_grid.h"

namespace forerun::cuda {
namespace {

constexpr int kMaxLanes = 16;  // upload threads; this many saturate the bus
constexpr std::size_t kLaneBytes = 4 << 20;
constexpr int kPackThreads = kTileCols * kCodeGroups;

// A strip as the WeightSource gives it: kTileCols rows, the gates first, and then their scales. Rows that do
// not exist are zeros.
struct Stored {
  char* data;
  int inputs;
  int row_bytes;
  int row_scales;  // 0 for bf16; for codes, a step and a low for each kLeastSpan
  bool gated;

  HOST_DEVICE std::size_t bytes() const { return kTileCols * (row_bytes + sizeof(float) * row_scales); }
  HOST_DEVICE Stored strip(int index) const {
    return {data + index * bytes(), inputs, row_bytes, row_scales, gated};
  }
  HOST_DEVICE int place_of(int col) const { return gated ? col % 2 * (kTileCols / 2) + col / 2 : col; }
  HOST_DEVICE char* row(int col) const { return data + place_of(col) * row_bytes; }
  HOST_DEVICE float* scales(int col) const {
    return reinterpret_cast<float*>(data + kTileCols * row_bytes) + place_of(col) * row_scales;
  }
};

struct PackArgs {
  Stored stored;
  TileView tiles;
  int first_strip;
  float* scales;  // gets each output's first, for W8A8 and FP8

  __device__ int strip() const { return first_strip + static_cast<int>(blockIdx.y); }
  __device__ char* tile() const {
    return const_cast<char*>(tiles.strip(strip())) + blockIdx.x * tiles.tile_bytes();
  }
};

// The grid of both packing kernels is (tile, strip).
__global__ void __launch_bounds__(kPackThreads) pack_lines_kernel(PackArgs args) {
  wait_for_earlier_kernels();
  const Stored stored = args.stored.strip(static_cast<int>(blockIdx.y));
  const int thread = static_cast<int>(threadIdx.x);
  for (int piece = thread; piece < kOperandBytes / 16; piece += kPackThreads) {
    const int first = static_cast<int>(blockIdx.x) * kLineBytes + piece % 8 * 16;
    const auto* from = reinterpret_cast<const std::uint8_t*>(stored.row(piece / 8)) + first;
    std::uint32_t words[4] = {};
#pragma unroll
    for (int i = 0; i < 16; ++i)
      words[i / 4] |= first + i < stored.row_bytes ? std::uint32_t{from[i]} << i % 4 * 8 : 0;
    *reinterpret_cast<uint4*>(args.tile() + args.tiles.offset(piece / 8, piece % 8 * 16)) = {
        words[0], words[1], words[2], words[3]};
  }
  if (thread >= kTileCols) return;
  if (args.tiles.precision == Precision::kFp8)
    reinterpret_cast<float*>(args.tile() + kOperandBytes)[thread] = stored.scales(thread)[blockIdx.x];
  if (args.scales != nullptr && blockIdx.x == 0)
    args.scales[args.strip() * kTileCols + thread] = *stored.scales(thread);
}

struct Scalars {
  struct Four {
    float at[4];

    __device__ float operator[](int i) const { return at[i]; }
    __device__ Four operator+(Four b) const {
      return {at[0] + b[0], at[1] + b[1], at[2] + b[2], at[3] + b[3]};
    }
    __device__ Four operator*(Four b) const {
      return {at[0] * b[0], at[1] * b[1], at[2] * b[2], at[3] * b[3]};
    }
    __device__ Four operator+(float b) const { return *this + Four{b, b, b, b}; }
    __device__ Four operator-(float b) const { return *this + -b; }
    __device__ Four operator*(float b) const { return *this * Four{b, b, b, b}; }
  };

  __device__ static Four least(Four a, Four b) {
    return {lesser(a[0], b[0]), lesser(a[1], b[1]), lesser(a[2], b[2]), lesser(a[3], b[3])};
  }
  __device__ static Four most(Four a, Four b) {
    return {fmaxf(a[0], b[0]), fmaxf(a[1], b[1]), fmaxf(a[2], b[2]), fmaxf(a[3], b[3])};
  }
};

// Packs one quantisation group of one output into a tile's `words`, which neighbouring outputs share.
struct GroupPacker {
  const TileView& tiles;
  Stored stored;
  int col;
  int group;
  int first;  // the group's first input
  std::uint32_t* words;

  __device__ void round() const {
    const auto* row = reinterpret_cast<const Bf16*>(stored.row(col));
    CodeGrid<Scalars>::Values values;
#pragma unroll
    for (int i = 0; i < kGroupInputs; ++i)
      values[i / 4].at[i % 4] = first + i < stored.inputs ? to_float(row[first + i]) : 0;
    const CodeGrid<Scalars> grid(values, bits_in(tiles.precision));
#pragma unroll
    for (int i = 0; i < kGroupInputs; i += 2) {
      const Scalars::Four codes = grid.codes_of(values[i / 4]);
      put(i, bits_of(codes[i % 4]), bits_of(codes[i % 4 + 1]));
    }
    words[tiles.grid_at(col, group) / 4] = grid.step().bits | std::uint32_t{grid.low().bits} << 16;
  }

  __device__ void copy_int4() const {
    for (int i = 0; i < kGroupInputs; i += 2) put(i, code(i), code(i + 1));
    words[tiles.grid_at(col, group) / 4] = grid(0);
  }

  __device__ void copy_codes() const {
    const CodeLayout& layout = tiles.codes;
    std::uint32_t* own = words + tiles.codes_at(col, group) / 4;
    for (int i = 0; i < min(kGroupInputs, stored.inputs - first); ++i) {
      const std::uint32_t place = layout.place_of(code(i));
      layout.for_each_field(col, i, [&](int word, int shift, std::uint32_t mask, int below) {
        atomicOr(own + word, (place >> below & mask) << shift);
      });
      if (i * layout.spans % kGroupInputs != 0) continue;
      const int span = i * layout.spans / kGroupInputs;
      auto* halves = reinterpret_cast<std::uint16_t*>(own);
      const float gain = layout.has_floats ? CodeLayout::kFloatStepGain : 1;
      halves[layout.step_at(col, span) / 2] = pack_pair(first_of(grid(i)) * gain, 0);
      if (layout.zero < 0) halves[layout.step_at(col, layout.spans + span) / 2] = grid(i) >> 16;
    }
  }

 private:
  __device__ std::uint32_t code(int i) const { return static_cast<std::uint8_t>(stored.row(col)[first + i]); }
  __device__ std::uint32_t grid(int i) const { return bits_of(stored.scales(col)[(first + i) / kLeastSpan]); }

  __device__ void put(int i, std::uint32_t code, std::uint32_t next) const {
    const int bit = tiles.code_bit(col, i);
    atomicOr(&words[tiles.codes_at(col, group) / 4 + bit / 32], ((code & 255) | (next & 255) << 16)
                                                                    << bit % 32);
  }
};

__global__ void __launch_bounds__(kPackThreads) pack_codes_kernel(const __grid_constant__ PackArgs args) {
  __shared__ std::uint32_t words[tile_bytes_of(Format::kCodes) / 4];
  wait_for_earlier_kernels();
  const int thread = static_cast<int>(threadIdx.x);
  const int count = args.tiles.tile_bytes() / 4;
  for (int i = thread; i < count; i += kPackThreads) words[i] = 0;
  __syncthreads();

  const int group = thread % kCodeGroups;
  const GroupPacker own{args.tiles,
                        args.stored.strip(static_cast<int>(blockIdx.y)),
                        thread / kCodeGroups,
                        group,
                        (static_cast<int>(blockIdx.x) * kCodeGroups + group) * kGroupInputs,
                        words};
  if (own.stored.row_scales == 0) {
    own.round();
  } else if (own.first < own.stored.inputs) {
    args.tiles.precision == Precision::kCodes ? own.copy_codes() : own.copy_int4();
  }
  __syncthreads();
  for (int i = thread; i < count; i += kPackThreads)
    reinterpret_cast<std::uint32_t*>(args.tile())[i] = words[i];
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

void read_strip(const WeightSource& source, int strips, int index, Stored stored) {
  const int parts = source.gated ? 2 : 1;
  const int first_col = index % strips * (kTileCols / parts);
  const int count = std::min(kTileCols / parts, source.cols() - first_col);
  if (count * parts < kTileCols) std::memset(stored.data, 0, stored.bytes());
  for (int part = 0; part < parts; ++part) {
    const int first = index / strips * source.outputs + part * source.cols() + first_col;
    if (source.codes.read) {
      read_codes(source, first, count, stored.row(part), stored.scales(part));
      continue;
    }
    keeps_bytes(source.precision)
        ? source.read_bytes(first, count, reinterpret_cast<std::uint8_t*>(stored.row(part)),
                            stored.scales(part))
        : source.read(first, count, reinterpret_cast<Bf16*>(stored.row(part)));
  }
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

Packer::Packer(int threads, int device) : pool_(std::min(threads, kMaxLanes)) {
  for (int i = 0; i < pool_.size(); ++i) lanes_.emplace_back(device);
}

void Packer::Lane::reserve(std::size_t wanted) {
  stream.make_current();
  if (wanted <= bytes) return;
  pinned = allocate_pinned(wanted);
  staged = allocate_device(wanted);
  bytes = wanted;
}

std::unique_ptr<WeightTiles> Packer::pack(const WeightSource& source) {
  lanes_[0].stream.make_current();
  auto weight = std::make_unique<WeightTiles>(source);
  if (source.precision == Precision::kCodes) weight->codes_ = CodeLayout::of(source.codes.format);
  const int strips = source.groups * weight->strips();
  const bool has_bytes = keeps_bytes(source.precision);
  weight->tiles_ =
      allocate_device(std::size_t{1} * strips * weight->view().depth_tiles * weight->view().tile_bytes());
  weight->bias_ = copy_to_device(bias_of(source, weight->strips()));
  if (has_bytes) weight->scales_ = allocate_device(sizeof(float) * strips * kTileCols);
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

  const Stored shape{.inputs = source.inputs,
                     .row_bytes = source.inputs * (has_bytes || source.codes.read ? 1 : 2),
                     .row_scales = source.codes.read ? source.inputs / kLeastSpan
                                   : has_bytes       ? scales_in_row(source.precision, source.inputs)
                                                     : 0,
                     .gated = source.gated};
  const int together =
      std::max(std::min(static_cast<int>(kLaneBytes / shape.bytes()), strips / pool_.size()), 1);
  std::atomic<bool> scales_by_output =
      source.precision == Precision::kFp8 && weight->view().depth_tiles <= kMaxSegments * kMaxFp8Tiles;
  pool_.for_each(ceil_div(strips, together), [&](int item, int thread) {
    Lane& lane = lanes_[thread];
    lane.reserve(std::max(shape.bytes(), kLaneBytes));
    PackArgs args{shape, weight->view(), item * together, static_cast<float*>(weight->scales_.get())};
    const int count = std::min(together, strips - args.first_strip);
    args.stored.data = static_cast<char*>(lane.pinned.get());
    for (int i = 0; i < count; ++i) {
      read_strip(source, weight->strips(), args.first_strip + i, args.stored.strip(i));
      if (scales_by_output && !has_one_scale_per_output(args.stored.strip(i))) scales_by_output = false;
    }
    args.stored.data = static_cast<char*>(lane.staged.get());
    lane.stream.enter(Part::kBetween);
    check(cudaMemcpyAsync(args.stored.data, lane.pinned.get(), count * shape.bytes(), cudaMemcpyHostToDevice,
                          lane.stream.handle()),
          "to upload weights");
    const Launch launch{dim3(args.tiles.depth_tiles, count), kPackThreads};
    is_widened(format_of(source.precision)) ? lane.stream.launch<pack_codes_kernel>(launch, args)
                                            : lane.stream.launch<pack_lines_kernel>(launch, args);
    check(cudaStreamSynchronize(lane.stream.handle()), "to upload weights");
  });
  check(cudaStreamSynchronize(nullptr), "to upload weights");
  weight->scales_by_output_ = scales_by_output;
  return weight;
}

}  // namespace forerun::cuda
