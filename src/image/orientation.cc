#include "image/orientation.h"

#include <algorithm>
#include <cstring>
#include <optional>

#include "image/codec.h"

namespace forerun {
namespace {

// An EXIF record is a TIFF file. Its first directory has a count, then entries of a tag, a type, a count and
// a value, in 2, 2, 4 and 4 bytes.
std::optional<std::uint32_t> exif_orientation(std::string_view exif) {
  constexpr std::string_view kPrefix("Exif\0\0", 6);
  constexpr std::uint32_t kTiffMagic = 42, kOrientationTag = 0x0112, kShort = 3, kLong = 4;
  constexpr std::size_t kEntryBytes = 12;
  while (exif.starts_with(kPrefix)) exif.remove_prefix(kPrefix.size());
  if (exif.size() < 8 || !(exif.starts_with("II") || exif.starts_with("MM"))) return std::nullopt;
  const auto number = [&](std::size_t offset, std::size_t bytes) {
    return read_unsigned(exif.substr(offset, bytes), exif[0] == 'M');
  };
  const std::size_t directory = number(4, 4);
  if (number(2, 2) != kTiffMagic || directory + 2 > exif.size()) return std::nullopt;
  const std::size_t end = std::min(exif.size(), directory + 2 + kEntryBytes * number(directory, 2));
  for (std::size_t entry = directory + 2; entry + kEntryBytes <= end; entry += kEntryBytes) {
    if (number(entry, 2) != kOrientationTag || number(entry + 4, 4) != 1) continue;
    const std::uint32_t type = number(entry + 2, 2);
    if (type == kShort || type == kLong) return number(entry + 8, type == kShort ? 2 : 4);
  }
  return std::nullopt;
}

// XMP has the orientation as an attribute or as an element.
std::uint32_t xmp_orientation(std::string_view xmp) {
  for (const std::string_view name : {"tiff:Orientation=\"", "tiff:Orientation>"}) {
    const std::size_t start = xmp.find(name);
    if (start != std::string_view::npos && start + name.size() < xmp.size())
      return xmp[start + name.size()] - '0';
  }
  return 1;
}

}  // namespace

int read_orientation(std::string_view exif, std::string_view xmp) {
  const std::uint32_t orientation = exif_orientation(exif).value_or(xmp_orientation(xmp));
  return orientation >= 1 && orientation <= 8 ? static_cast<int>(orientation) : 1;
}

PictureSize upright_size(PictureSize stored, int orientation) {
  return orientation >= 5 ? PictureSize{stored.width, stored.height} : stored;
}

Picture turn_upright(Picture stored, int orientation) {
  if (orientation == 1) return stored;
  // Where the upright picture's first pixel is stored, and how far a step right or down moves from there.
  std::ptrdiff_t first = 0, right = 3, down = std::ptrdiff_t{3} * stored.size.width;
  if (orientation == 2 || orientation == 3 || orientation == 7 || orientation == 8) {
    first += right * (stored.size.width - 1);
    right = -right;
  }
  if (orientation == 3 || orientation == 4 || orientation == 6 || orientation == 7) {
    first += down * (stored.size.height - 1);
    down = -down;
  }
  if (orientation >= 5) std::swap(right, down);

  const PictureSize size = upright_size(stored.size, orientation);
  Picture upright{size, std::vector<std::uint8_t>(stored.rgb.size())};
  const std::uint8_t* in = stored.rgb.data() + first;
  constexpr int kStrip = 64;  // columns; the stored rows that they come from stay in the cache
  for (int left = 0; left < size.width; left += kStrip) {
    const int end = std::min(left + kStrip, size.width);
    for (std::ptrdiff_t y = 0; y < size.height; ++y) {
      std::uint8_t* out = upright.rgb.data() + 3 * y * size.width;
      for (int x = left; x < end; ++x) std::memcpy(out + 3 * x, in + (y * down + x * right), 3);
    }
  }
  return upright;
}

}  // namespace forerun
