#include "image/decode.h"

#include <algorithm>

#include "base/check.h"
#include "base/fail.h"
#include "image/codec.h"
#include "image/orientation.h"

namespace forerun {
namespace {

using std::string_view_literals::operator""sv;

struct Codec {
  PictureHeader (*read_header)(std::string_view);
  Picture (*decode)(std::string_view);
};

bool has_at(std::string_view bytes, std::size_t offset, std::string_view signature) {
  return bytes.size() >= offset && bytes.substr(offset).starts_with(signature);
}

// Names a format that people send and that has no decoder here, or returns nothing.
std::string_view other_format(std::string_view bytes) {
  if (has_at(bytes, 4, "ftyp")) {
    // The first box lists brands. Both formats may have the general "mif1" among them.
    const std::string_view brands = bytes.substr(0, std::min(read_unsigned(bytes.substr(0, 4)), 256U));
    for (const std::string_view brand : {"avif", "avis"})
      if (brands.find(brand) != std::string_view::npos) return "an AVIF";
    for (const std::string_view brand : {"heic", "heix", "hevc", "mif1", "msf1"})
      if (brands.find(brand) != std::string_view::npos) return "a HEIC";
  }
  if (bytes.starts_with("BM") && has_at(bytes, 15, "\0\0\0"sv)) return "a BMP";
  if (bytes.starts_with("II*\0"sv) || bytes.starts_with("MM\0*"sv)) return "a TIFF";
  if (bytes.starts_with("\xff\x0a") || has_at(bytes, 4, "JXL ")) return "a JPEG XL";
  if (bytes.starts_with("%PDF-")) return "a PDF";
  if (bytes.substr(0, 1024).find("<svg") != std::string_view::npos) return "an SVG";
  return {};
}

Codec codec_for(std::string_view bytes) {
  if (bytes.empty()) fail("it is empty; send a JPEG, PNG, WebP or GIF file");
  if (bytes.starts_with("\xff\xd8\xff")) return {read_jpeg_header, decode_jpeg};
  if (bytes.starts_with("\x89PNG\r\n\x1a\n")) return {read_png_header, decode_png};
  if (bytes.starts_with("RIFF") && has_at(bytes, 8, "WEBP")) return {read_webp_header, decode_webp};
  if (bytes.starts_with("GIF87a") || bytes.starts_with("GIF89a")) return {read_gif_header, decode_gif};
  if (const std::string_view format = other_format(bytes); !format.empty())
    fail("it is {} file; convert it to JPEG, PNG, WebP or GIF", format);
  fail("its format is unknown; send a JPEG, PNG, WebP or GIF file");
}

PictureHeader read_checked_header(std::string_view bytes) {
  if (bytes.size() > kMaxPictureBytes) {
    fail("it has {} bytes, and the limit is {} MiB; scale it down or compress it more", bytes.size(),
         kMaxPictureBytes >> 20);
  }
  const PictureHeader header = codec_for(bytes).read_header(bytes);
  const PictureSize size = upright_size(header.size, header.orientation);
  if (size.pixels() > kMaxPicturePixels || std::max(size.height, size.width) > kMaxPictureEdge) {
    fail("it is {} pixels wide and {} high, and the limits are {} in all and {} on an edge; scale it down",
         size.width, size.height, kMaxPicturePixels, kMaxPictureEdge);
  }
  if (size.pixels() > kPixelsOfAnyFile + kMaxPixelsPerByte * bytes.size()) {
    fail(
        "it is {} pixels wide and {} high in only {} bytes; send the whole file, or scale it down to {} "
        "pixels",
        size.width, size.height, bytes.size(), kPixelsOfAnyFile);
  }
  return header;
}

}  // namespace

PictureSize read_picture_size(std::string_view bytes) {
  const PictureHeader header = read_checked_header(bytes);
  return upright_size(header.size, header.orientation);
}

Picture decode_picture(std::string_view bytes) {
  const PictureHeader header = read_checked_header(bytes);
  Picture stored = codec_for(bytes).decode(bytes);
  FORERUN_CHECK(stored.size == header.size && stored.rgb.size() == 3 * header.size.pixels());
  return turn_upright(std::move(stored), header.orientation);
}

}  // namespace forerun
