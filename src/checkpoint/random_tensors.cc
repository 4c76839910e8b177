#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/fail.h"
#include "base/random.h"
#include "checkpoint/mxfp4.h"
#include "checkpoint/tensors.h"

namespace forerun {
namespace {

constexpr int kPool = 1 << 16;
constexpr int kPiece = 16;

// Billions of values take too long to draw one by one, so a row is made of pieces from a pool of them.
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
      bytes_.push_back(format == Precision::kFp8 ? word & 0xbf : word);  // in FP8, sizes under 2
    }
  }

  bool has(const std::string& name) const override {
    return (name.ends_with("experts.gate_up_proj") && !keeps_bytes(format_)) ||
           name == "model.embed_tokens.weight" || (with_head_ && name == "lm_head.weight");
  }

  RowReader matrix(const std::string& name, int, int cols) override {
    const std::uint64_t key = key_of(name);
    std::vector<Bf16> pool(kPool + kPiece);
    const float half_range = std::sqrt(3.0F / static_cast<float>(cols));
    for (int i = 0; i < std::ssize(pool); ++i)
      pool[i] = to_bf16((2 * random_fraction(~key, i) - 1) * half_range);
    return [pool = std::move(pool), key, cols](int first, int count, Bf16* out) {
      fill_from(pool, key, first, count, cols, out);
    };
  }

  Precision format_of(const std::string&, int) const override {
    return keeps_bytes(format_) ? format_ : Precision::kBf16;
  }

  ByteReader byte_rows(const std::string& name, int, int cols) override {
    const float spread = format_ == Precision::kFp8 ? 0.6F : 74;  // of the bytes' values
    return [this, key = key_of(name), cols, spread](int first, int count, std::uint8_t* out, float* scales) {
      fill_from(bytes_, key, first, count, cols, out);
      std::fill_n(scales, count * scales_in_row(format_, cols),
                  1 / (spread * std::sqrt(static_cast<float>(cols))));
    };
  }

  std::optional<CodedMatrix> coded_stack(const std::string& name, int, int, int cols) override {
    if (format_ != Precision::kCodes) return std::nullopt;
    if (cols % kMxfp4.span != 0)
      fail("MXFP4 takes multiples of 32 inputs, and {} has {}; use bf16", name, cols);
    const float spread = 2.9F;  // of the codes' values
    const auto exponent = static_cast<std::uint8_t>(127 - std::lround(std::log2(spread * std::sqrt(cols))));
    const auto read = [this, key = key_of(name), cols, exponent](int first, int count, CodeRows out) {
      std::vector<std::uint8_t> pairs(std::size_t{1} * count * cols / 2);
      fill_from(bytes_, key, first, count, cols / 2, pairs.data());
      decode_mxfp4(pairs.data(), std::vector(count * cols / kMxfp4.span, exponent).data(), count * cols, out);
    };
    return CodedMatrix{kMxfp4, read};
  }

  std::vector<float> vector(const std::string& name, int size) override {
    const float centre = name.ends_with("bias") || name.ends_with("conv1d.weight") ? 0 : 1;
    // A drafter's final norm. With flat logits it would guess one token, and grow no trees.
    const float gain = name == "norm.weight" ? 4 : name.ends_with("correction_bias") ? 0.02F : 1;
    const std::uint64_t key = key_of(name);
    std::vector<float> values(size);
    for (int i = 0; i < size; ++i) values[i] = gain * (centre + random_fraction(key, i) - 0.5F);
    return values;
  }

  std::vector<float> array(const std::string& name, const std::vector<std::int64_t>& shape) override {
    return vector(
        name, static_cast<int>(std::reduce(shape.begin(), shape.end(), std::int64_t{1}, std::multiplies())));
  }

  std::vector<std::int64_t> integers(const std::string&) override { return {}; }

 private:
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
