// Walks a PNG's chunks without libpng, which would decode the pixels to reach the metadata that follows them.
#include <zlib.h>

#include <algorithm>
#include <charconv>
#include <climits>
#include <string>

#include "image/codec.h"
#include "image/orientation.h"

namespace forerun {
namespace {

constexpr std::size_t kMaxPngTextBytes = 1 << 20;  // the orientation is near the start of a longer text

// What follows the first `separator`, or nothing.
std::string_view after_first(char separator, std::string_view text) {
  const std::size_t found = text.find(separator);
  return found == std::string_view::npos ? std::string_view() : text.substr(found + 1);
}

struct PngChunk {
  std::string_view type, data;

  bool is_text_named(std::string_view keyword) const {
    return (type == "tEXt" || type == "zTXt" || type == "iTXt") && data.substr(0, data.find('\0')) == keyword;
  }

  // As much of a text chunk's content as can be read.
  std::string text() const {
    std::string_view rest = after_first('\0', data);
    if (type == "tEXt" || rest.size() < 2) return std::string(rest.substr(0, kMaxPngTextBytes));
    const bool compressed = type == "zTXt" || rest[0] != 0;
    // zTXt has a method before the content. iTXt has a flag, a method, a language and a translated keyword.
    rest = type == "zTXt" ? rest.substr(1) : after_first('\0', after_first('\0', rest.substr(2)));
    if (!compressed) return std::string(rest.substr(0, kMaxPngTextBytes));
    std::string content(kMaxPngTextBytes, '\0');
    uLongf length = content.size();
    uncompress(reinterpret_cast<Bytef*>(content.data()), &length, reinterpret_cast<const Bytef*>(rest.data()),
               rest.size());
    content.resize(length);
    return content;
  }
};

// ImageMagick and GIMP keep EXIF in a text: three lines of heading, then lines of hexadecimal digits.
std::string bytes_of_raw_profile(std::string_view text) {
  for (int line = 0; line < 3; ++line) text = after_first('\n', text);
  std::string bytes;
  while (text.size() >= 2) {
    std::uint8_t byte = 0;
    const char pair[] = {text[0], text[1]};
    const bool digits = std::from_chars(pair, pair + 2, byte, 16).ptr == pair + 2;
    if (digits) bytes += static_cast<char>(byte);
    text.remove_prefix(digits ? 2 : 1);
  }
  return bytes;
}

PictureSize size_in(const PngChunk& header) {
  if (header.type != "IHDR" || header.data.size() != 13) fail_damaged("PNG", "it does not start with IHDR");
  const auto edge = [&](std::size_t offset) {
    const std::uint32_t length = read_unsigned(header.data.substr(offset, 4));
    if (length == 0 || length > INT_MAX) fail_damaged("PNG", "its size is invalid");
    return static_cast<int>(length);
  };
  return {edge(4), edge(0)};
}

}  // namespace

PictureHeader read_png_header(std::string_view bytes) {
  constexpr std::size_t kSignatureBytes = 8, kFramingBytes = 12;  // a length, a type and a checksum
  PictureSize size;
  PngChunk exif, raw_profile, xmp;
  bool has_pixels = false;
  for (bytes.remove_prefix(kSignatureBytes); bytes.size() >= kFramingBytes;) {
    const std::size_t length = read_unsigned(bytes.substr(0, 4));
    const PngChunk chunk{bytes.substr(4, 4), bytes.substr(8, length)};
    has_pixels |= chunk.type == "IDAT";
    if (length > bytes.size() - kFramingBytes) break;
    if (size.width == 0) size = size_in(chunk);
    if (chunk.type == "IEND" && !has_pixels) fail_damaged("PNG", "it has no pixels");
    if (chunk.type == "IEND" || (chunk.type == "fcTL" && has_pixels)) break;  // the first frame ends here
    if (chunk.type == "eXIf") exif = chunk;
    if (chunk.is_text_named("Raw profile type exif")) raw_profile = chunk;
    if (chunk.is_text_named("XML:com.adobe.xmp")) xmp = chunk;
    bytes.remove_prefix(kFramingBytes + length);
  }
  if (size.width == 0 || !has_pixels) fail_cut_short("PNG");
  const std::string profile = bytes_of_raw_profile(raw_profile.text());
  return {size, read_orientation(exif.data.empty() ? profile : exif.data, xmp.text())};
}

}  // namespace forerun
