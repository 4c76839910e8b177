#include "checkpoint/packed_matrix.h"

#include <algorithm>
#include <cmath>
#include <cstring>

namespace forerun {
namespace {

// The bit offset of a row's field in a word that is packed along the outputs.
int shift_of_output(const PackedLayout& layout, int row) {
  const int place = row % (32 / layout.bits);
  return layout.bits * (layout.packing == Packing::kAwq ? place / 2 + place % 2 * 4 : place);
}

int zero_of(const PackedLayout& layout, std::uint32_t low_bits) {
  const std::uint32_t missing = layout.packing == Packing::kGptq ? 1 : 0;
  return static_cast<int>((low_bits + missing) & ((1U << layout.bits) - 1));
}

// Extracts the nibble at `shift` from each word. The inner loop has a fixed length, so that it is vectorised.
void pick_nibbles(const std::uint32_t* __restrict words, int shift, std::size_t count,
                  std::uint8_t* __restrict out) {
  for (; count > 0; count -= kLeastSpan, words += kLeastSpan, out += kLeastSpan) {
    for (int i = 0; i < kLeastSpan; ++i) out[i] = (words[i] >> shift) & 15;
  }
}

void unpack_nibbles(const std::uint32_t* words, std::size_t count, std::uint8_t* out) {
  for (std::size_t i = 0; i < count; i += 8) {
    std::uint64_t bytes = *words++;
    bytes = (bytes | bytes << 16) & 0x0000ffff0000ffff;
    bytes = (bytes | bytes << 8) & 0x00ff00ff00ff00ff;
    bytes = (bytes | bytes << 4) & 0x0f0f0f0f0f0f0f0f;
    std::memcpy(out + i, &bytes, sizeof bytes);
  }
}

// Gathers the words of a range of rows. unpack() then fills `codes`, `steps` and `lows` for one of them.
class PackedRows {
 public:
  std::vector<std::uint8_t> codes;
  std::vector<float> steps, lows;

  PackedRows(const PackedMatrix& matrix, int first, int count)
      : codes(round_up(matrix.cols, kLeastSpan)),
        steps(matrix.groups()),
        lows(matrix.groups()),
        matrix_(matrix),
        loaded_(matrix.loaded()),
        rows_in_line_(matrix.packing == Packing::kAwq ? 8 : 1),
        first_line_(first / rows_in_line_),
        length_(matrix.packing == Packing::kAwq ? matrix.cols : matrix.words_for(matrix.cols)) {
    const std::size_t lines = ceil_div(first + count, rows_in_line_) - first_line_;
    lines_.resize(lines * length_ + kLeastSpan);
    if (matrix.packing == Packing::kCompressed) {
      matrix.checkpoint->read(*matrix.words, sizeof(std::uint32_t) * first * length_,
                              std::as_writable_bytes(std::span(lines_).first(lines * length_)));
      return;
    }
    constexpr std::size_t kTile = 16;  // words in a cache line
    const std::size_t stride = matrix.words->shape[1];
    const std::uint32_t* from = loaded_->words.data() + first_line_;
    for (std::size_t start = 0; start < length_; start += kTile) {
      const std::size_t end = std::min(start + kTile, length_);
      for (std::size_t line = 0; line < lines; ++line) {
        for (std::size_t i = start; i < end; ++i) lines_[line * length_ + i] = from[i * stride + line];
      }
    }
  }

  void unpack(int row) {
    unpack_codes(&lines_[(row / rows_in_line_ - first_line_) * length_], row);
    const bool by_rows = matrix_.packing == Packing::kCompressed;
    const std::size_t groups = steps.size();
    const std::size_t word = row / (32 / matrix_.bits);
    const std::size_t words = matrix_.words_for(matrix_.rows);
    const int shift = shift_of_output(matrix_, row);
    for (std::size_t group = 0; group < groups; ++group) {
      const int zero =
          loaded_->zeros.empty()
              ? 1 << (matrix_.bits - 1)
              : zero_of(matrix_,
                        loaded_->zeros[by_rows ? word * groups + group : group * words + word] >> shift);
      steps[group] = loaded_->scales[by_rows ? row * groups + group : group * matrix_.rows + row];
      lows[group] = -static_cast<float>(zero) * steps[group];
    }
  }

  void write_values(float* out) const {
    const std::int32_t* group = loaded_->groups.data();
    for (int col = 0; col < matrix_.cols; ++col)
      out[col] = lows[group[col]] + steps[group[col]] * static_cast<float>(codes[col]);
  }

 private:
  void unpack_codes(const std::uint32_t* line, int row) {
    if (matrix_.packing == Packing::kAwq) {
      pick_nibbles(line, shift_of_output(matrix_, row), codes.size(), codes.data());
    } else if (matrix_.bits == 4) {
      unpack_nibbles(line, codes.size(), codes.data());
    } else {
      std::memcpy(codes.data(), line, codes.size());
    }
  }

  const PackedMatrix& matrix_;
  std::shared_ptr<const PackedMatrix::Loaded> loaded_;
  int rows_in_line_;  // a line is the words that hold a row; in AWQ, 8 rows share one
  int first_line_;
  std::size_t length_;
  std::vector<std::uint32_t> lines_;
};

// The zero point if the matrix is symmetric, else -1.
int common_zero(const PackedMatrix& matrix) {
  const int middle = 1 << (matrix.bits - 1);
  if (matrix.zeros == nullptr) return middle;
  const auto words = matrix.checkpoint->all<std::uint32_t>(*matrix.zeros);
  const std::uint32_t repeated =
      matrix.bits == 4 ? (words[0] & 15) * 0x11111111U : (words[0] & 255) * 0x01010101U;
  const bool are_alike = std::ranges::count(words, repeated) == std::ssize(words);
  return are_alike && zero_of(matrix, repeated) == middle ? middle : -1;
}

std::vector<float> dequantize(const PackedMatrix& matrix, int first, int count) {
  std::vector<float> values(std::size_t{1} * count * matrix.cols);
  PackedRows reader(matrix, first, count);
  for (int row = 0; row < count; ++row) {
    reader.unpack(first + row);
    reader.write_values(&values[std::size_t{1} * row * matrix.cols]);
  }
  return values;
}

CodedMatrix requantized_to_8_bits(const PackedMatrix& matrix) {
  static constexpr int kZero = 128;
  const int span = matrix.cols % 32 == 0 ? 32 : kLeastSpan;
  const auto round = [matrix, span](int first, int count, CodeRows out) {
    const std::vector<float> values = dequantize(matrix, first, count);
    for (std::int64_t start = 0; start < std::ssize(values); start += span) {
      const float* value = &values[start];
      float largest = 0;
      for (int i = 0; i < span; ++i) largest = std::max(largest, std::abs(value[i]));
      const float step = to_float(to_bf16(largest / (kZero - 1)));
      const float inverse = step > 0 ? 1 / step : 0;
      const CodeRows own = out.from(start);
      for (int i = 0; i < span; ++i)
        own.codes[i] =
            static_cast<std::uint8_t>(std::min(255.F, std::max(0.F, value[i] * inverse + (kZero + 0.5F))));
      std::fill_n(own.steps, span / kLeastSpan, step);
      std::fill_n(own.lows, span / kLeastSpan, -kZero * step);
    }
  };
  return {{.bits = 8, .span = span, .zero = kZero}, round};
}

}  // namespace

std::vector<std::int64_t> PackedLayout::by_rows(int all_rows, int width) const {
  if (stacked > 0) return {stacked, all_rows / stacked, width};
  return {all_rows, width};
}

std::vector<std::int64_t> PackedLayout::words_shape() const {
  if (packing == Packing::kAwq) return {cols, words_for(rows)};
  if (packing == Packing::kCompressed) return by_rows(rows, words_for(cols));
  return {words_for(cols), rows};
}

std::vector<std::int64_t> PackedLayout::zeros_shape() const {
  if (packing == Packing::kCompressed) return by_rows(words_for(rows), groups());
  return {groups(), words_for(rows)};
}

std::vector<std::int64_t> PackedLayout::scales_shape() const {
  if (packing == Packing::kCompressed) return by_rows(rows, groups());
  return {groups(), rows};
}

PackedMatrix::Loaded PackedMatrix::load() const {
  Loaded all{.scales = checkpoint->floats(*scales, 0, std::size_t{1} * rows * groups())};
  if (packing != Packing::kCompressed) all.words = checkpoint->all<std::uint32_t>(*words);
  if (zeros != nullptr) all.zeros = checkpoint->all<std::uint32_t>(*zeros);
  if (order != nullptr) all.groups = checkpoint->all<std::int32_t>(*order);
  for (int col = 0; order == nullptr && col < cols; ++col) all.groups.push_back(col / group_size);
  return all;
}

RowReader PackedMatrix::values() const {
  return [*this](int first, int count, Bf16* out) {
    std::ranges::transform(dequantize(*this, first, count), out, to_bf16);
  };
}

std::optional<CodedMatrix> PackedMatrix::coded() const {
  if (cols % kLeastSpan != 0) return std::nullopt;
  if (order != nullptr) return requantized_to_8_bits(*this);
  if (group_size % kLeastSpan != 0) return std::nullopt;
  const auto read = [*this](int first, int count, CodeRows out) {
    PackedRows reader(*this, first, count);
    for (int row = first; row < first + count; ++row, out = out.from(cols)) {
      reader.unpack(row);
      std::copy_n(reader.codes.data(), cols, out.codes);
      for (int group = 0, col = 0; col < cols; ++group, col += group_size) {
        const int spans = std::min(group_size, cols - col) / kLeastSpan;
        std::fill_n(out.from(col).steps, spans, reader.steps[group]);
        std::fill_n(out.from(col).lows, spans, reader.lows[group]);
      }
    }
  };
  const int span = group_size % 64 == 0 ? 64 : group_size % 32 == 0 ? 32 : kLeastSpan;
  return CodedMatrix{{.bits = bits, .span = span, .zero = common_zero(*this)}, read};
}

}  // namespace forerun
