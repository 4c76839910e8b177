#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "base/bf16.h"
#include "base/views.h"
#include "ops/codes.h"
#include "ops/gate.h"
#include "ops/lora.h"
#include "ops/precision.h"
#include "state/sequences.h"

// The operands of ops, other than matrices and batches: weights, norms and KV caches.
namespace forerun {

constexpr bool keeps_bytes(Precision precision) {
  return precision == Precision::kW8A8 || precision == Precision::kFp8;
}

HOST_DEVICE constexpr bool has_codes(Precision precision) {
  return precision == Precision::kInt8 || precision == Precision::kInt4;
}

HOST_DEVICE constexpr int bits_in(Precision precision) {
  return precision == Precision::kBf16 ? 16 : precision == Precision::kInt4 ? 4 : 8;
}

// The group size of kInt8 and kInt4: this many inputs of one output share a step and a low, in one word.
constexpr int kGroupInputs = kStrideUnit;

constexpr int kFp8Inputs = 128;  // the group size of kFp8; kW8A8 has one scale per output

constexpr int scales_in_row(Precision precision, int inputs) {
  return precision == Precision::kFp8 ? ceil_div(inputs, kFp8Inputs) : 1;
}

// Like a RowReader, for kW8A8 and kFp8: fills the rows' bytes and their scales.
using ByteReader = std::function<void(int first, int count, std::uint8_t* rows, float* scales)>;

// Where a GPU keeps a weight, and with whose arithmetic it multiplies. Other back ends have one place.
enum class Placement {
  kDevice,
  kHost,
  kDeviceAsHost,  // on the GPU, but with the bits that kHost would give
};

// A linear layer to be packed by a back end: [outputs][inputs], as checkpoints store it.
struct WeightSource {
  int outputs = 0;
  int inputs = 0;
  // The first half of the outputs gates the second: the product has outputs / 2 columns.
  bool gated = false;
  std::vector<float> bias;  // empty, or one for each output
  RowReader read;

  Precision precision = Precision::kBf16;

  // The number of matrices of this shape in a grouped matmul, such as MoE experts. Each has its own rows.
  int groups = 1;
  ByteReader read_bytes;  // replaces `read` for kW8A8 and kFp8
  CodedMatrix codes;      // replaces `read` for kCodes, and for kInt4 that the checkpoint has quantised
  Gate gate;
  std::vector<LoraTerm> lora;
  bool has_many_rows = false;  // it never decodes, as in a vision tower, so a GPU need not split its inputs
  Placement placement = Placement::kDevice;

  int cols() const { return gated ? outputs / 2 : outputs; }
  int bits() const { return codes.read ? codes.format.bits : bits_in(precision); }
  // For kCodes with a gate: the smallest format that holds all groups' gates (half 0), or their up
  // projections.
  CodeFormat format_of_half(int half) const {
    CodeFormat format = codes.format_of(half * cols(), cols());
    for (int group = 1; group < groups; ++group)
      format = format.with(codes.format_of((2 * group + half) * cols(), cols()));
    format.span = lesser(format.span, 32);
    return format;
  }
  std::size_t bytes() const { return base_bytes() + lora_bytes(); }
  std::size_t lora_bytes() const {
    return lora.empty() ? 0 : sizeof(Bf16) * groups * StackedLora::rank_of(*this) * (outputs + inputs);
  }
  std::size_t base_bytes() const {
    const std::size_t rows = std::size_t{1} * groups * outputs;
    if (precision == Precision::kBf16) return sizeof(Bf16) * rows * inputs;
    if (keeps_bytes(precision)) return rows * (inputs + sizeof(float) * scales_in_row(precision, inputs));
    return rows * ceil_div(inputs, kGroupInputs) * 4 *
           (precision == Precision::kCodes ? codes.format.words_of_group() : 2 * bits() + 1);
  }
};

// A linear layer, packed as its back end reads it.
class Weight {
 public:
  explicit Weight(const WeightSource& source)
      : cols(source.cols()),
        inputs(source.inputs),
        gated(source.gated),
        gate(source.gate),
        precision(source.precision),
        bits(source.bits()),
        groups(source.groups),
        has_many_rows(source.has_many_rows),
        placement(source.placement),
        bytes(source.bytes()) {}
  virtual ~Weight() = default;

  const int cols;
  const int inputs;
  const bool gated;
  const Gate gate;
  const Precision precision;
  const int bits;
  const int groups;
  const bool has_many_rows;
  const Placement placement;
  std::size_t bytes;  // less than the source's if the back end has compressed it
};

// The rows of a grouped matmul, cut into consecutive groups.
struct RowGroups {
  DeviceSpan<int> starts;  // one more than there are groups; if left out, the groups are equal
  bool are_fresh = false;  // no matmul has run since `starts` was written, so a GPU must wait to read it

  HOST_DEVICE int start(int group, int groups, int rows) const {
    return starts.data != nullptr ? starts[group] : rows / groups * group;
  }
};

// Whether a matmul overwrites its fp32 output or adds to it (a residual). A gated one stores activations.
enum class Write { kStore, kAdd };

struct Norm {
  const float* scale = nullptr;  // padded with zeros like a matrix row; null for no norm
  float epsilon = 0;
  const float* shift = nullptr;  // a bias, added last; only RmsNormOp applies it
};

// An optional gather and scatter of rows. Step i reads row from[i] and writes row to[i], and is skipped if
// either is -1. A list that is left out stands for i itself. There is a step for each of `to`, or else for
// each row of the output.
struct RowMap {
  DeviceSpan<int> from;
  DeviceSpan<int> to;

  int steps(Matrix out) const { return to.data != nullptr ? to.size : out.rows; }
  HOST_DEVICE int source(int i) const { return from.data != nullptr ? from[i] : i; }
  HOST_DEVICE int target(int i) const { return source(i) < 0 ? -1 : to.data != nullptr ? to[i] : i; }
};

// The head counts and head dimension of grouped-query attention (GQA).
struct Heads {
  int queries = 0;
  int kv = 0;
  int head_dim = 0;
  int stride = 0;  // Backend::head_stride(): in the cache and in rotated queries, zeros follow each head
  bool is_int8 = false;  // the cache has int8 in place of bf16, with a scale for each key and each value

  bool operator==(const Heads&) const = default;

  HOST_DEVICE int group() const { return queries / kv; }
};

// Quantises a key or a value to int8. The scale is rounded to bf16, because a GPU dequantises in bf16.
struct KvScale {
  float scale;
  float inverse;

  HOST_DEVICE explicit KvScale(float largest)
      : scale(to_float(to_bf16(largest / 127))), inverse(scale > 1e-30F ? 1 / scale : 0) {}
  HOST_DEVICE std::int8_t code(float value) const {
    return static_cast<std::int8_t>(rintf(fminf(fmaxf(value * inverse, -127), 127)));
  }
};

// One layer's paged KV cache: [block][KV head][keys, then values][tile]. A tile has kBlockTokens * stride
// elements, in an order that the back end chooses. An int8 tile ends with a float scale for each token.
struct KvLayer {
  Bf16* data = nullptr;
  Heads heads;
  int window = 0;                // sliding window: a row sees this many keys, its own included; 0 for all
  const float* sinks = nullptr;  // attention sinks: by query head, the score of a key with a zero value

  HOST_DEVICE int tile_size() const {
    return kBlockTokens * (heads.is_int8 ? heads.stride / 2 + 2 : heads.stride);
  }
  HOST_DEVICE std::int64_t block_size() const { return std::int64_t{2} * heads.kv * tile_size(); }
  HOST_DEVICE int tile_of(int block, int head) const { return 2 * (block * heads.kv + head); }  // of the keys
  HOST_DEVICE Bf16* keys(int block, int head) const {
    return data + std::int64_t{tile_of(block, head)} * tile_size();
  }
  HOST_DEVICE Bf16* values(int block, int head) const { return keys(block, head) + tile_size(); }
  HOST_DEVICE static std::int8_t* codes(Bf16* tile) { return reinterpret_cast<std::int8_t*>(tile); }
  HOST_DEVICE float* scales(Bf16* tile) const {
    return reinterpret_cast<float*>(tile + kBlockTokens * heads.stride / 2);
  }
  HOST_DEVICE int first_key(int position) const { return window > 0 ? greater(position + 1 - window, 0) : 0; }
};

struct KvCache {
  Bf16* data = nullptr;
  Heads heads;
  int layers = 0;
  int blocks = 0;

  // For MLA, whose cells are plain rows. `heads` then describes one KV head, half as wide as a cell.
  DeviceTable<Bf16> cells(int index) const { return {layer(index).data, 2 * heads.stride}; }

  HOST_DEVICE KvLayer layer(int index, int window = 0) const {
    KvLayer view{data, heads, window};
    view.data += view.block_size() * blocks * index;
    return view;
  }
};

// The per-head norms and RoPE between the QKV projection and attention.
struct Rotary {
  Matrix rotations;  // for each row, width / 2 cosines and as many sines; element i pairs with i + width / 2
  Norm query_norm;   // over each head, before the rotation
  Norm key_norm;
  Norm value_norm;
};

// The largest batch and context that attention must handle, and its scratch memory for them.
struct AttentionSpace {
  int max_rows = 0;
  int max_length = 0;
  void* scratch = nullptr;  // Backend::attention_scratch_bytes()
};

}  // namespace forerun
