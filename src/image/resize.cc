#include "image/resize.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numbers>
#include <numeric>
#include <span>

#include "base/check.h"

namespace forerun {
namespace {

constexpr int kWeightBits = 22;  // of 32, a pixel takes 8, and the sign and the overshoot one each
constexpr int kLanes = 16;       // the bytes in a register of SSE2 or NEON

double radius_of(Filter filter) {
  return filter == Filter::kLanczos ? 3 : filter == Filter::kBicubic ? 2 : 1;
}

double sinc(double x) { return x == 0 ? 1 : std::sin(x * std::numbers::pi) / (x * std::numbers::pi); }

// Here and in Taps, another order of operations would round some weights differently from Pillow.
double filter_at(Filter filter, double distance) {
  const double x = std::abs(distance);
  if (x >= radius_of(filter)) return 0;
  if (filter == Filter::kLanczos) return sinc(x) * sinc(x / 3);
  if (filter == Filter::kBilinear) return 1 - x;
  return x < 1 ? (1.5 * x - 2.5) * x * x + 1 : (((x - 5) * x + 8) * x - 4) * -0.5;  // Keys' cubic, a = -0.5
}

// A fixed-point weight, high * 2^16 + low. It is split because SSE2 has no fast 32-bit multiplication.
struct SplitWeight {
  std::int16_t high, low;
};

// For each output pixel along one edge: the first input pixel that it reads, and the weights from there on.
class Taps {
 public:
  Taps(int in_length, int out_length, Filter filter) : starts_{0} {
    const double scale = static_cast<double>(in_length) / out_length;
    const double widening = std::max(scale, 1.0), radius = radius_of(filter) * widening, step = 1 / widening;
    std::vector<double> values;
    for (int i = 0; i < out_length; ++i) {
      const double center = (i + 0.5) * scale;
      const int first = std::max(static_cast<int>(std::floor(center - radius + 0.5)), 0);
      const int end = std::min(static_cast<int>(std::floor(center + radius + 0.5)), in_length);
      values.clear();
      for (int j = first; j < end; ++j) values.push_back(filter_at(filter, (j - center + 0.5) * step));
      const double total = std::accumulate(values.begin(), values.end(), 0.0);
      for (const double value : values) {
        const int weight = static_cast<int>(value / total * (1 << kWeightBits) + std::copysign(0.5, value));
        const auto low = static_cast<std::int16_t>(weight);
        weights_.push_back({static_cast<std::int16_t>((weight - low) >> 16), low});
      }
      firsts_.push_back(first);
      starts_.push_back(weights_.size());
    }
  }

  std::size_t first(std::size_t i) const { return firsts_[i]; }
  std::span<const SplitWeight> weights(std::size_t i) const {
    return {weights_.data() + starts_[i], starts_[i + 1] - starts_[i]};
  }

 private:
  std::vector<int> firsts_;
  std::vector<std::size_t> starts_;
  std::vector<SplitWeight> weights_;
};

// out[i] = the sum over t of weights[t] * in[t * stride + i], rounded and clamped. At -O2, GCC vectorises
// only loops of a fixed length that write to local arrays. The partial sums may wrap: the total fits in 32
// bits.
template <int kCount>
void weighted_sums(const std::uint8_t* in, std::size_t stride, std::span<const SplitWeight> weights,
                   std::uint8_t* out) {
  std::uint32_t low[kCount] = {};
  std::uint16_t high[kCount] = {};
  std::size_t offset = 0;
  for (const SplitWeight weight : weights) {
    for (int i = 0; i < kCount; ++i) {
      const std::int16_t value = in[offset + i];
      low[i] += value * weight.low;
      high[i] += value * weight.high;
    }
    offset += stride;
  }
  std::uint8_t bytes[kCount];
  for (int i = 0; i < kCount; ++i) {
    const auto upper = static_cast<std::int16_t>(high[i] + (low[i] >> 16) + (1 << (kWeightBits - 17)));
    const auto rounded = static_cast<std::int16_t>(upper >> (kWeightBits - 16));
    bytes[i] = std::min<std::int16_t>(std::max<std::int16_t>(rounded, 0), 255);
  }
  std::memcpy(out, bytes, kCount);
}

// Makes output line `i` from input lines of `length` bytes, which lie one after another.
void resample_line(const std::uint8_t* lines, std::size_t length, const Taps& taps, std::size_t i,
                   std::uint8_t* out) {
  const std::uint8_t* in = lines + taps.first(i) * length;
  const std::span weights = taps.weights(i);
  if (length < kLanes) {
    for (std::size_t x = 0; x < length; x += 3) weighted_sums<3>(in + x, length, weights, out + x);
    return;
  }
  for (std::size_t x = 0; x < length; x += kLanes) {
    const std::size_t start = std::min(x, length - kLanes);  // the last group overlaps the one before
    weighted_sums<kLanes>(in + start, length, weights, out + start);
  }
}

Picture resize_height(const Picture& in, int height, Filter filter) {
  const Taps taps(in.size.height, height, filter);
  const std::size_t row_bytes = std::size_t{3} * in.size.width;
  Picture out{{height, in.size.width}, std::vector<std::uint8_t>(height * row_bytes)};
  for (int y = 0; y < height; ++y) resample_line(in.rgb.data(), row_bytes, taps, y, &out.rgb[y * row_bytes]);
  return out;
}

// Transposes a band of rows at a time, so that the bytes that share a weight are neighbours here too.
Picture resize_width(const Picture& in, int width, Filter filter) {
  const Taps taps(in.size.width, width, filter);
  const std::size_t height = in.size.height, in_width = in.size.width, out_width = width;
  Picture out{{in.size.height, width}, std::vector<std::uint8_t>(3 * height * out_width)};
  std::vector<std::uint8_t> band(3 * in_width * std::min<std::size_t>(height, kLanes));
  std::uint8_t* const columns = band.data();  // [in_width, rows, 3]
  for (std::size_t top = 0; top < height; top += kLanes) {
    const std::size_t rows = std::min<std::size_t>(height - top, kLanes);
    const std::uint8_t* from = in.rgb.data() + 3 * top * in_width;
    std::uint8_t* to = out.rgb.data() + 3 * top * out_width;
    for (std::size_t x = 0; x < in_width; ++x)
      for (std::size_t y = 0; y < rows; ++y)
        std::memcpy(columns + 3 * (x * rows + y), from + 3 * (y * in_width + x), 3);
    for (std::size_t x = 0; x < out_width; ++x) {
      std::uint8_t column[3 * kLanes];
      resample_line(columns, 3 * rows, taps, x, column);
      for (std::size_t y = 0; y < rows; ++y) std::memcpy(to + 3 * (y * out_width + x), column + 3 * y, 3);
    }
  }
  return out;
}

}  // namespace

Picture resize(const Picture& picture, PictureSize size, Filter filter) {
  const PictureSize from = picture.size;
  FORERUN_CHECK(std::min({from.height, from.width, size.height, size.width}) > 0);
  FORERUN_CHECK(picture.rgb.size() == 3 * from.pixels());
  if (size == from) return picture;
  if (size.height == from.height) return resize_width(picture, size.width, filter);
  if (size.width == from.width) return resize_height(picture, size.height, filter);
  // Each pass rounds to 8 bits, so their order shows in the result. This is Pillow's rule. With it, the
  // picture between the passes is never larger than both the input and the output.
  const std::int64_t rows_lost = from.height - size.height, columns_lost = from.width - size.width;
  if (rows_lost > 0 && rows_lost > 2 * columns_lost)
    return resize_width(resize_height(picture, size.height, filter), size.width, filter);
  return resize_height(resize_width(picture, size.width, filter), size.height, filter);
}

}  // namespace forerun
