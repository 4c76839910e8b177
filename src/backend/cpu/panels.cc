#include "backend/cpu/panels.h"

#include <algorithm>
#include <atomic>

#include "backend/cpu/code_words.h"
#include "backend/cpu/lora_panels.h"
#include "backend/cpu/twelve_bits.h"
#include "backend/quantize.h"

namespace forerun::cpu {

namespace {

static_assert(kGroupSize == kGroupInputs && 4 * kFp8Words == kFp8Inputs);

int words_of_output(Precision precision, int inputs, int pair_unit) {
  const int groups = ceil_div(inputs, kGroupInputs);
  if (precision == Precision::kBf16) return round_up(ceil_div(inputs, 2), pair_unit);
  if (keeps_bytes(precision)) return groups * kGroupInputs / 4 + scales_in_row(precision, inputs);
  return groups * (2 * bits_in(precision) + 1);
}

// The layouts of a kCodes weight's parts. Each takes the smallest format that holds it in all groups.
std::array<CodeWords, 2> layouts_of(const WeightSource& source) {
  if (source.precision != Precision::kCodes) return {};
  if (!source.gated) return {words_for(source.codes.format)};
  return {words_for(source.format_of_half(0)), words_for(source.format_of_half(1))};
}

int words_of_output(const CodeWords& layout, int inputs) {
  return layout.block_groups == 0 ? 0
                                  : ceil_div(inputs, kGroupInputs) / layout.block_groups * layout.block_words;
}

// The kernels read every byte as a normal number, so an exponent of 0 starts at 2^-7. That holds the larger
// four subnormals exactly. The others, and zero, become 2^-7: one 57,344th of the largest.
Pair as_normal_fp8(Pair byte) {
  const Pair size = byte & 127;
  return size >= 8 ? byte : (byte & 128) | (size > 4 ? 2 * size - 8 : 0);
}

}  // namespace

Panels::Panels(const WeightSource& source, const Kernels& kernels, ThreadPool& pool)
    : Weight(source), lanes_(kernels.lanes), panel_cols_(kernels.panel_cols), codes_(layouts_of(source)) {
  const bool may_shrink =
      kernels.has_twelve_bits && precision == Precision::kBf16 && inputs % (2 * kRunPairs) == 0;
  if (!may_shrink || !write_all_in_twelve_bits(source, pool)) {
    const auto words = [&](int part) {
      return precision == Precision::kCodes ? words_of_output(codes_[part], inputs)
                                            : words_of_output(precision, inputs, kernels.pair_unit);
    };
    allocate(words(0), words(1));
    write_all(source, pool);
    bytes = bytes_for(source);
  }
  if (!source.bias.empty()) bias_.resize(std::size_t{1} * panels() * panel_cols_);
  for (int panel = 0; panel < panels() && !bias_.empty(); ++panel)
    std::copy_n(&source.bias[outputs_of(panel).first], outputs_of(panel).count, &bias_[panel * panel_cols_]);
  if (!source.lora.empty()) lora_ = std::make_unique<LoraPanels>(source, *this, kernels, pool);
}

std::size_t Panels::bytes_for(const WeightSource& source) {
  if (source.precision != Precision::kCodes) return source.bytes();
  std::size_t words = 0;
  for (const CodeWords& layout : layouts_of(source)) words += words_of_output(layout, source.inputs);
  return sizeof(Pair) * words * source.groups * source.cols() + source.lora_bytes();
}

void Panels::allocate(int pairs, int up_pairs) {
  pairs_ = {pairs, gated ? up_pairs : 0};
  plane_pairs_ = std::int64_t{groups} * units() * (pairs_[0] + pairs_[1]) * lanes_;
  planes_.reset();
  planes_ = allocate_host(sizeof(Pair) * plane_pairs_ * (panel_cols_ / lanes_), Pages::kHuge);
}

// Gives up on a matrix with too many exceptions, such as a pruned one, whose zeros are all exceptions.
bool Panels::write_all_in_twelve_bits(const WeightSource& source, ThreadPool& pool) {
  constexpr int kWeightsPerException = 500;  // trained weights have one in about 17,000
  allocate(twelve_bit_words(inputs), twelve_bit_words(inputs));
  const std::int64_t outputs = std::int64_t{groups} * source.outputs;
  std::atomic<std::int64_t> allowed = outputs * inputs / kWeightsPerException;
  std::vector<std::vector<Exception>> by_panel(panels());
  pool.split(panels(), [&](int begin, int end) {
    std::vector<Bf16> stored(std::size_t{1} * panel_cols_ * inputs);
    for (int panel = begin; panel < end && allowed >= 0; ++panel) {
      const auto [first, width] = outputs_of(panel);
      source.read(first, width, stored.data());
      for (int col = 0; col < width; ++col)
        write_twelve_bits(&stored[col * inputs], inputs, column(panel, col), lanes_, col, by_panel[panel]);
      std::ranges::sort(by_panel[panel], {}, &Exception::input);
      allowed -= std::ssize(by_panel[panel]);
    }
  });
  if (allowed < 0) return false;
  for (const std::vector<Exception>& own : by_panel) {
    first_exceptions_.push_back(static_cast<int>(exceptions_.size()));
    exceptions_.insert(exceptions_.end(), own.begin(), own.end());
  }
  first_exceptions_.push_back(static_cast<int>(exceptions_.size()));
  bytes = sizeof(Pair) * outputs * pairs_[0] + sizeof(Exception) * exceptions_.size() + source.lora_bytes();
  return true;
}

void Panels::write_all(const WeightSource& source, ThreadPool& pool) {
  pool.split(panels(), [&](int begin, int end) {
    std::vector<Bf16> stored(std::size_t{1} * panel_cols_ * inputs);
    for (int panel = begin; panel < end; ++panel) {
      const auto [first, width] = outputs_of(panel);
      if (keeps_bytes(precision)) {
        write_bytes(source.read_bytes, first, width, panel);
      } else if (source.codes.read) {
        write_codes(source.codes.read, first, width, panel);
      } else {
        source.read(first, width, stored.data());
        for (int col = 0; col < width; ++col) {
          const Bf16* values = &stored[col * inputs];
          const auto rounded = [&](int index) { return quantize(values, inputs, index, precision); };
          precision == Precision::kBf16 ? write_pairs(values, column(panel, col))
                                        : write_groups(rounded, column(panel, col));
        }
      }
    }
  });
}

Panels::~Panels() = default;

Panels::Outputs Panels::outputs_of(int panel) const {
  const int parts = gated ? 2 : 1;
  const int first_col = panel / parts % units() * panel_cols_;
  return {(panel / parts / units() * parts + panel % parts) * cols + first_col,
          std::min(panel_cols_, cols - first_col)};
}

void Panels::write_pairs(const Bf16* values, Pair* target) const {
  for (int pair = 0; pair < inputs / 2; ++pair)
    memcpy(target + pair * lanes_, values + 2 * pair, sizeof(Pair));
  if (inputs % 2 != 0) target[inputs / 2 * lanes_] = values[inputs - 1].bits;
}

void Panels::write_groups(auto group_at, Pair* target) const {
  const int lanes = lanes_;
  for (int index = 0; index < input_groups(); ++index, target += lanes) {
    const WeightGroup group = group_at(index);
    const auto fours = __builtin_bit_cast(std::array<Pair, kGroupInputs / 4>, group.codes);
    for (std::size_t i = 0; i < fours.size(); ++i, target += lanes) {
      *target = fours[i];
      if (precision == Precision::kInt4) *target |= fours[++i] << 4;
    }
    *target = group.step.bits | Pair{group.low.bits} << 16;
  }
}

void Panels::write_codes(const CodeReader& read, int first, int count, int panel) const {
  CodeBuffer buffer(std::size_t{1} * count * inputs);
  read(first, count, buffer.rows());
  for (int col = 0; col < count; ++col) {
    const CodeRows row = buffer.rows().from(col * inputs);
    precision == Precision::kCodes
        ? write_code_words(codes_[part_of(panel)], row, inputs, column(panel, col), lanes_)
        : write_groups([row](int index) { return group_of(row, index); }, column(panel, col));
  }
}

void Panels::write_bytes(const ByteReader& read, int first, int count, int panel) const {
  const int row_scales = scales_in_row(precision, inputs);
  std::vector<std::uint8_t> bytes(std::size_t{1} * count * inputs);
  std::vector<float> scales(std::size_t{1} * count * row_scales);
  read(first, count, bytes.data(), scales.data());
  const int words = pairs_[0] - row_scales;
  const bool is_fp8 = precision == Precision::kFp8;
  for (int col = 0; col < count; ++col) {
    Pair* target = column(panel, col);
    const float* scale = &scales[col * row_scales];
    for (int word = 0; word < words; ++word, target += lanes_) {
      Pair codes = 0;
      if (4 * word < inputs) memcpy(&codes, &bytes[col * inputs + 4 * word], std::min(inputs - 4 * word, 4));
      const auto fp8 = [codes](int i) { return as_normal_fp8(codes >> 8 * i & 255); };
      *target = is_fp8 ? fp8(2) | fp8(0) << 8 | fp8(3) << 16 | fp8(1) << 24 : codes ^ 0x80808080U;
      if (word + 1 < words && (!is_fp8 || (word + 1) % kFp8Words != 0)) continue;
      target += lanes_;
      *target = bits_of(*scale++ / (is_fp8 ? kFp8Widening : 1));
    }
  }
}

Pair* Panels::column(int panel, int col) const {
  const std::int64_t unit = gated ? panel / 2 : panel;
  const std::int64_t first = unit * (pairs_[0] + pairs_[1]) + part_of(panel) * pairs_[0];
  return static_cast<Pair*>(planes_.get()) + col / lanes_ * plane_pairs_ + first * lanes_ + col % lanes_;
}

MatmulTask Panels::task(int group, Matrix in, Matrix out, Write write) const {
  const Epilogue ungated = write == Write::kAdd ? Epilogue::kAdd : Epilogue::kStore;
  const int first_panel = group * units() * (gated ? 2 : 1);
  return {.in = in.data,
          .in_stride = in.stride,
          .rows = in.rows,
          .planes = column(first_panel, 0),
          .plane_pairs = plane_pairs_,
          .pairs = pairs_[0],
          .precision = precision,
          .bias = bias_.empty() ? nullptr : &bias_[first_panel * panel_cols_],
          .epilogue = gated ? Epilogue::kGate : ungated,
          .out = out.data,
          .out_stride = out.stride,
          .cols = cols,
          .gate = gate,
          .codes = codes_[0],
          .up = {pairs_[1], codes_[1]},
          .first_exceptions = first_exceptions_.empty() ? nullptr : &first_exceptions_[first_panel],
          .exceptions = exceptions_.data()};
}

void Panels::read_row(int output, float* out) const {
  read_base_row(output, out);
  if (lora_) lora_->adapt_row(output, out);
}

void Panels::read_base_row(int output, float* out) const {
  const Pair* pairs = column(output / panel_cols_, output % panel_cols_);
  if (precision == Precision::kCodes) return read_code_words(codes_[0], pairs, lanes_, inputs, out);
  if (!first_exceptions_.empty()) {
    read_twelve_bits(pairs, lanes_, inputs, out);
    for (int i = first_exceptions_[output / panel_cols_]; i < first_exceptions_[output / panel_cols_ + 1];
         ++i) {
      if (exceptions_[i].col == output % panel_cols_)
        out[exceptions_[i].input] = to_float({exceptions_[i].bits});
    }
    return;
  }
  const auto half = [&](int pair, int which) {
    return to_float({static_cast<std::uint16_t>(pairs[pair * lanes_] >> (which * 16))});
  };
  for (int input = 0; input < inputs; ++input) {
    if (precision == Precision::kBf16) {
      out[input] = half(input / 2, input % 2);
      continue;
    }
    const int first = input / kGroupInputs * (2 * bits + 1);
    const int i = input % kGroupInputs;
    const int shift = i % 4 * 8 + (precision == Precision::kInt4 ? i & 4 : 0);
    const Pair code = pairs[(first + i * bits / 32) * lanes_] >> shift & ((1U << bits) - 1);
    out[input] = half(first + 2 * bits, 1) + half(first + 2 * bits, 0) * static_cast<float>(code);
  }
}

}  // namespace forerun::cpu
