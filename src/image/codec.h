#pragma once

#include <cstdint>
#include <string_view>

#include "base/fail.h"
#include "image/picture.h"

namespace forerun {

struct PictureHeader {
  PictureSize size;     // as stored, before the orientation is applied
  int orientation = 1;  // EXIF's number, from 1 to 8
};

// Two functions for each format. A decoder is called only after the header has passed the limits, and returns
// the picture as stored. It touches memory as the file yields rows, so that a false size costs little.
PictureHeader read_jpeg_header(std::string_view bytes);
Picture decode_jpeg(std::string_view bytes);
PictureHeader read_png_header(std::string_view bytes);
Picture decode_png(std::string_view bytes);
PictureHeader read_webp_header(std::string_view bytes);
Picture decode_webp(std::string_view bytes);
PictureHeader read_gif_header(std::string_view bytes);
Picture decode_gif(std::string_view bytes);

[[noreturn]] inline void fail_cut_short(std::string_view format) {
  fail("the {} is cut short; send the whole file", format);
}

[[noreturn]] inline void fail_damaged(std::string_view format, std::string_view cause) {
  fail("the {} cannot be decoded ({}); save it again with an image editor", format, cause);
}

// Lengthens `bytes` by `count`, and returns the start of the new part.
inline std::uint8_t* extend(std::vector<std::uint8_t>& bytes, std::size_t count) {
  bytes.resize(bytes.size() + count);
  return bytes.data() + bytes.size() - count;
}

// Composites RGBA pixels, whose alpha is not premultiplied, on white.
inline void composite_on_white(const std::uint8_t* rgba, std::size_t pixels, std::uint8_t* rgb) {
  for (std::size_t i = 0; i < pixels; ++i, rgba += 4, rgb += 3) {
    const unsigned alpha = rgba[3];
    for (int c = 0; c < 3; ++c)
      rgb[c] = alpha == 255 ? rgba[c] : (rgba[c] * alpha + 255 * (255 - alpha) + 127) / 255;
  }
}

// The unsigned integer in up to four bytes.
inline std::uint32_t read_unsigned(std::string_view bytes, bool big_endian = true) {
  std::uint32_t value = 0;
  for (std::size_t i = 0; i < bytes.size(); ++i)
    value = value << 8 | static_cast<std::uint8_t>(bytes[big_endian ? i : bytes.size() - 1 - i]);
  return value;
}

}  // namespace forerun
