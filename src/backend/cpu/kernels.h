#pragma once

#include <cstddef>
#include <cstdint>

#include "ops/gate.h"
#include "ops/precision.h"
#include "state/delta_chunk.h"

// The border between the CPU back end and the code that is compiled once for each instruction set. Only plain
// data crosses it: an inline function seen by both sides could be linked in a form that this CPU cannot run.
namespace forerun::cpu {

// Two bf16 values, the first in the lower half.
using Pair = std::uint32_t;

// Weights are packed in *panels* of Kernels::panel_cols outputs, a few vectors wide. Each vector lies in its
// own *plane*, as [panel][input pair][lane], since a core reaches its bandwidth only on several streams at
// once. A panel's pairs are padded to a multiple of Kernels::pair_unit, which is a multiple of this.
constexpr int kPairUnit = 2;

// bf16 weights can be stored in 12 bits with every value intact. A weight keeps its sign in bit 15, and in
// bits 0 to 10 how far its other bits lie above its output's *base*. That spans 16 powers of two; a smaller
// weight is an Exception. A panel starts with a pair of bases, and then has kRunWords words for each
// kRunPairs pairs. Word j holds pair j. Pair 12 + j is split over the spare bits 11 to 14 of words j, j + 4
// and j + 8.
constexpr int kRunPairs = 16;
constexpr int kRunWords = 12;
constexpr int kTwelveBitRange = 0x7ff;

struct Exception {
  int input;
  std::uint16_t col;  // in its panel
  std::uint16_t bits;
};

// These give a pair without its base, for a word or a vector of words. They are static, so that each
// instruction set gets its own copy.
[[gnu::always_inline]] static inline auto own_pair(auto word) { return word & 0x87ff87ffU; }
[[gnu::always_inline]] static inline auto pieced_pair(auto a, auto b, auto c) {
  return (a >> 11 & 0x000f000fU) | (b >> 7 & 0x00f000f0U) | (c >> 3 & 0x07000700U) | (c << 1 & 0x80008000U);
}

// A quantised panel has words in place of pairs: for each group of inputs the codes, then a pair of step and
// low. An 8-bit word holds four inputs. A 4-bit word holds eight, the first four in the low halves of its
// bytes. A W8A8 panel has no such pairs: its codes are the weights plus 128, and a float scale ends it.
constexpr int kGroupSize = 64;

// The layout of a kCodes panel that stores indices into an IqGrid. A block has 256 inputs, and in this order:
//
// - The unit, a float. Then a nibble n for each span, whose step is 2 n + 1 units. In a format with lows,
//   only three bits are n, and the fourth is set if the low is -9/8 of the step, not -7/8.
// - The indices, cut into bit fields of 8, 4, 2 and 1 bits, the widest and lowest first. A field's words have
//   the even indices in their lower halves, and the odd ones in their upper halves.
// - A word of signs for each 32 inputs, with nibbles in the order of a grid row. Bit i is for the i-th 8
//   inputs.
struct GridWords {
  const Pair* rows;  // null in a panel that stores codes
  int width;
  int high_bits;  // of an index, beyond 8
  bool has_signs;
  int first_sign_word;
};

// The layout of any other kCodes panel. A *block* has its scales, and then the codes of one group, or of four
// for K-quants.
//
// The scales are a pair of step and low for each span, or only the steps if the format has a zero point.
// K-quants have a stream of bits instead: the fp16 units, and then each span's factors. A group's codes are
// cut into bit fields of 8, 4, 2 and 1 bits, the widest and lowest first. A field's words hold four inputs in
// their bytes' lowest bits, the next four above those, and so on.
struct CodeWords {
  int bits;
  int span;  // 16 or 32
  int zero;
  const std::uint8_t* table;
  int factor_bits;
  int block_groups;
  int scale_words;
  int block_words;
  GridWords grid;
};
constexpr int kMaxBlockGroups = 4;

// For each block of inputs, an FP8 panel has this many words and then a float scale. A word's upper bytes are
// one pair and its lower bytes the next. The last block may have half the words.
constexpr int kFp8Words = 32;
// Widening turns an FP8 byte into a normal bf16 of this fraction of its value. The scale makes up for it.
constexpr float kFp8Widening = 0x1p-8F;

// A group of one row's activations, quantised to int8 for a quantised panel.
struct ByteGroup {
  std::int8_t values[kGroupSize];
  float scale;
  float sum;  // of the scaled values; for W8A8, the running sum of the row's bytes

  // For kCodes, these replace `scale` and `sum`.
  float half_scales[2];
  union {
    float span_sums[4];            // of the scaled values, if the format has lows
    std::int32_t span_offsets[4];  // minus the zero point times the sum of the bytes, if it has none
  };
};

constexpr int kBlockRows = 64;  // rows that share a pass over a panel; twice as many for 12-bit weights

enum class Epilogue { kStore, kAdd, kGate };

// A LoRA's shrink, A x, for kShrinkRanks rows of A.
constexpr int kShrinkRanks = 4;

struct ShrinkTask {
  const void* in;  // activations
  int in_stride;
  int rows;
  const std::uint16_t* a;
  int inputs;  // a multiple of kGroupSize, and the stride of `a`
  void* out;   // activations
  int out_stride;
};

// A LoRA's expand, B (A x), which is added to a matmul's sums. B is packed in bf16 panels like the weight.
// Each panel has only the ranks that its outputs use.
struct ExpandTask {
  const void* shrunk;  // A x, as activations; null without a LoRA
  int shrunk_stride;
  const Pair* planes;
  std::int64_t plane_pairs;
  int pairs;
  const int* first_ranks;  // of each panel
  const float* gains;      // in the panels' order, or null
};

struct MatmulTask {
  // Activations, or for integer weights ByteGroups as [group][row], of at most kBlockRows rows.
  const void* in;
  int in_stride;
  int rows;
  const Pair* planes;  // with kGate, a panel of gates precedes each panel of the values that they gate
  std::int64_t plane_pairs;
  int pairs;
  Precision precision;
  const float* bias;  // in the panels' order, or null
  Epilogue epilogue;
  void* out;
  int out_stride;
  int cols;
  Gate gate;
  CodeWords codes;
  // With kGate, these replace `pairs`, and for kCodes `codes` and `in`, in the panels of gated values. A
  // checkpoint may give an up projection another format than its gate.
  struct {
    int pairs;  // 0 without kGate
    CodeWords codes;
    const void* in;  // null if it is the same
  } up;
  ExpandTask lora;
  // Null unless bf16 weights are stored in 12 bits. A panel's exceptions are sorted by input.
  const int* first_exceptions;  // of each panel, and of the one after the last
  const Exception* exceptions;
};

// A KV tile is a series of lines of kLinePairs pairs. Keys have a line for each pair of elements, with a pair
// for each key. Values have lines for each pair of keys, with a pair for each element. In an int8 cache, the
// pairs are of bytes.
constexpr int kLinePairs = 16;
constexpr int kSpan = 2 * kLinePairs;  // heads are padded to a multiple of this many elements
constexpr int kNearCells = 16;

constexpr int kProductLines = 4;   // lines that attention multiplies at once
constexpr int kSegmentKeys = 128;  // keys in one step of the online softmax; changing it changes the bits
constexpr int kTaskQueries = 192;  // the most queries that share a pass over the KV cache

// One head's RMSNorm and RoPE, in which element i pairs with element i + width / 2.
struct RopeTask {
  const float* head;
  int width;
  const float* norm_scale;  // null for no norm
  float epsilon;
  const float* rotation;  // cosines, then sines; null for no RoPE
  void* out;
  bool as_floats;  // or else bf16
};

// One query head of one row.
struct AttentionQuery {
  const void* elements;  // bf16 or fp32, as Kernels::bf16_queries says
  void* out;             // activations
  const int* near_cells;
  int first_key;
  int position;
  float sink;      // minus infinity for none
  float* log_sum;  // may be null
};

// GQA for queries of one sequence that share a KV head. A row's queries are consecutive.
struct AttentionTask {
  const AttentionQuery* queries;
  int count;
  int width;
  int stride;
  float scale;
  const char* keys;  // this KV head's tile in block 0; its values follow
  bool is_int8;
  int tile_bytes;
  std::int64_t block_bytes;
  const int* blocks;

  // Scratch memory.
  float* sums;
  int sum_stride;  // a multiple of kProductLines lines
  void* packed_queries;
  void* gathered_values;  // for kSegmentKeys keys
};

// MLA for one row, and up to Kernels::tile_heads heads. Widths are read up to a multiple of kSpan.
struct MlaTask {
  const float* queries;
  std::int64_t query_stride;
  int heads;
  int key_width;
  int value_width;
  float scale;
  const float* sinks;  // or null
  const std::uint16_t* cache;
  int cell_width;
  const int* cells;
  int keys;
  float* scores;  // scratch, with room for keys + kSpan floats for each of tile_heads
  int score_stride;
  void* out;  // activations
  std::int64_t out_stride;
  float* log_sums;  // may be null
  int log_sum_stride;
};

struct Summary {
  int best;
  float log_sum;
};

struct Kernels {
  const char* name;
  bool bf16_activations;
  bool bf16_queries;
  bool has_twelve_bits;
  bool has_fma;
  bool bounds_pairs;  // no two neighbours among quantised activations add up to more than 128
  int lanes;
  int panel_cols;
  int pair_unit;
  int tile_heads;  // for MLA
  int cheap_rows;

  // Computes the panel_cols outputs from unit * panel_cols on.
  void (*matmul)(const MatmulTask& task, int unit);
  void (*shrink)(const ShrinkTask& task);
  // Quantises a row of activations; group i goes to out[i * out_stride]. W8A8's groups share one scale.
  void (*round_to_bytes)(const void* in, int groups, Precision precision, const CodeWords& codes,
                         ByteGroup* out, int out_stride);
  void (*rope)(const RopeTask& task);
  void (*attend)(const AttentionTask& task);
  void (*mla_attention)(const MlaTask& task);
  float (*convolve)(const Convolution& conv);  // returns the sum of the results' squares
  void (*delta_chunk)(const DeltaChunk& chunk);
  // Only copies if `scale` is null.
  void (*rms_norm)(const float* in, const float* scale, const float* shift, float epsilon, int size,
                   void* out, bool as_floats);
  void (*layer_norm)(const float* in, const float* scale, const float* shift, float epsilon, int size,
                     void* out, bool as_floats);
  void (*gelu)(const float* in, int size, void* activations);
  void (*tanh_gelu)(const float* in, int size, void* activations);
  Summary (*summarize)(const float* logits, int size);

  // For measuring the roofline. read() returns a checksum, and multiply() the FLOPs that it did.
  std::uint32_t (*read)(const void* data, std::size_t bytes, int streams, bool prefetch);
  double (*multiply)(int steps);
};

extern const Kernels kPortableKernels;
extern const Kernels kAvx2Kernels;
extern const Kernels kAvx512Kernels;
extern const Kernels kAvx512VnniKernels;
extern const Kernels kAvx512Bf16Kernels;
extern const Kernels kAmxKernels;
extern const Kernels kNeonKernels;

}  // namespace forerun::cpu
