#include <algorithm>
#include <cmath>
#include <mutex>

#include "base/fail.h"
#include "base/random.h"
#include "checkpoint/mxfp4.h"
#include "checkpoint/tensors.h"

namespace forerun {
namespace {

constexpr int kPool = 1 << 16;
constexpr int kPiece = 16;

// Drawing billions of values would be slow, so each row is copied in pieces from a pool of random values.
template <class T>
void fill_from(const std::vector<T>& pool, std::uint64_t key, int first, int count, int cols, T* out) {
  for (int row = first; row < first + count; ++row) {
    const std::uint64_t row_key = random_bits(key, row);
    for (int col = 0; col < cols; col += kPiece)
      out = std::copy_n(&pool[random_word(row_key, col) % kPool], lesser(kPiece, cols - col), out);
  }
}

class RandomTensors final : public Tensors {
 public:
  RandomTensors(std::uint64_t seed, bool with_head, Precision format)
      : seed_(seed), with_head_(with_head), format_(format) {
    for (int i = 0; i < kPool + kPiece && format != Precision::kBf16; ++i) {
      const std::uint32_t word = random_word(seed, i);
      bytes_.push_back(format == Precision::kFp8 ? word & 0xbf : word);  // FP8 magnitudes below 2
    }
  }

  bool has(const std::string& name) const override {
    return (name.ends_with("experts.gate_up_proj") && !keeps_bytes(format_)) ||
           name == "model.embed_tokens.weight" || (with_head_ && name == "lm_head.weight");
  }

  bool is_random() const override { return true; }
  bool has_codes(const std::string& /*name*/) const override { return format_ == Precision::kCodes; }

  MatrixSource matrix(const std::string& name, MatrixShape shape) override {
    MatrixSource source{shape.all_rows(), shape.cols, values_of(key_of(name), shape.cols)};
    if (keeps_bytes(format_)) {
      source.byte_format = format_;
      source.bytes = bytes_of(key_of(name), shape.cols);
    } else if (format_ == Precision::kCodes && shape.stacked > 0) {
      source.codes = mxfp4_of(name, shape.cols);
      source.values = widened(source.codes->read, shape.cols);
    }
    return source;
  }

  std::vector<float> array(const std::string& name, const std::vector<std::int64_t>& shape) override {
    const float centre =
        name.ends_with("bias") || name.ends_with("conv1d.weight") || name.ends_with("_fn") ? 0 : 1;
    // "norm.weight" is a drafter's final norm. With flat logits, no draft would be likely enough to expand.
    const float gain = name == "norm.weight"                                              ? 4
                       : name.ends_with("correction_bias") || name.ends_with("gate.bias") ? 0.02F
                                                                                          : 1;
    const std::uint64_t key = key_of(name);
    std::vector<float> values(elements_in(shape));
    for (int i = 0; i < std::ssize(values); ++i) values[i] = gain * (centre + random_fraction(key, i) - 0.5F);
    return values;
  }

  std::vector<std::int64_t> integers(const std::string&) override { return {}; }
  // Each row has distinct values.
  std::vector<int> indices(const std::string& name, const std::vector<std::int64_t>& shape,
                           int end) override {
    std::vector<int> values(elements_in(shape));
    const auto cols = static_cast<int>(shape.back());
    const std::uint64_t key = key_of(name);
    for (int i = 0; i < std::ssize(values); ++i)
      values[i] = static_cast<int>((random_word(key, i / cols) % end + i % cols) % end);
    return values;
  }

 private:
  // The pool is drawn at the first read, since a matrix that is kept in 8 bits never needs it.
  static RowReader values_of(std::uint64_t key, int cols) {
    const auto pool = std::make_shared<std::pair<std::once_flag, std::vector<Bf16>>>();
    return [=](int first, int count, Bf16* out) {
      std::call_once(pool->first, [&] {
        const float half_range = std::sqrt(3.0F / static_cast<float>(cols));
        pool->second.resize(kPool + kPiece);
        for (int i = 0; i < kPool + kPiece; ++i)
          pool->second[i] = to_bf16((2 * random_fraction(~key, i) - 1) * half_range);
        // Trained weights have a few values too small for 12 bits, and benchmarks must pay for them too.
        for (int i = kPool / 10; i < kPool; i += kPool / 5) pool->second[i] = to_bf16(half_range * 0x1p-20F);
      });
      fill_from(pool->second, key, first, count, cols, out);
    };
  }

  ByteReader bytes_of(std::uint64_t key, int cols) const {
    const float spread = format_ == Precision::kFp8 ? 0.6F : 74;  // the standard deviation of the bytes
    return [=, this](int first, int count, std::uint8_t* out, float* scales) {
      fill_from(bytes_, key, first, count, cols, out);
      std::fill_n(scales, count * scales_in_row(format_, cols),
                  1 / (spread * std::sqrt(static_cast<float>(cols))));
    };
  }

  CodedMatrix mxfp4_of(const std::string& name, int cols) const {
    if (cols % kMxfp4.span != 0)
      fail("MXFP4 takes multiples of 32 inputs, and {} has {}; use bf16", name, cols);
    const float spread = 2.9F;  // the standard deviation of the codes' values
    const auto exponent = static_cast<std::uint8_t>(127 - std::lround(std::log2(spread * std::sqrt(cols))));
    return {kMxfp4, [=, this, key = key_of(name)](int first, int count, CodeRows out) {
              std::vector<std::uint8_t> pairs(std::size_t{1} * count * cols / 2);
              fill_from(bytes_, key, first, count, cols / 2, pairs.data());
              decode_mxfp4(pairs.data(), std::vector(count * cols / kMxfp4.span, exponent).data(),
                           count * cols, out);
            }};
  }

  std::uint64_t key_of(const std::string& name) const {
    std::uint64_t key = seed_;
    for (const unsigned char letter : name) key = random_bits(key, letter);
    return key;
  }

  std::uint64_t seed_;
  bool with_head_;
  Precision format_;
  std::vector<std::uint8_t> bytes_;
};

}  // namespace

std::unique_ptr<Tensors> make_random_tensors(std::uint64_t seed, bool with_head, Precision format) {
  return std::make_unique<RandomTensors>(seed, with_head, format);
}

}  // namespace forerun
