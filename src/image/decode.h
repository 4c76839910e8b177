#pragma once

#include <cstddef>
#include <string_view>

#include "image/picture.h"

namespace forerun {

// Above the 20 to 50 MB of a phone's largest JPEG.
inline constexpr std::size_t kMaxPictureBytes = 64 << 20;
// Phones take photos of 200 megapixels. A picture at the limit takes 768 MiB.
inline constexpr std::size_t kMaxPicturePixels = 1 << 28;
// Decoders and resize() keep tens of bytes for each pixel of an edge. Only a PNG can have a longer one.
inline constexpr int kMaxPictureEdge = 1'000'000;
// A WebP or a GIF of 40 bytes can hold a blank picture of any size. So a file of any length may have the
// pixels of an 8K screen, and each of its bytes allows some more. Photos have under 50 pixels a byte.
inline constexpr std::size_t kPixelsOfAnyFile = 1 << 25;
inline constexpr std::size_t kMaxPixelsPerByte = 1024;
// Encoders write about 10 scans. Each one is a pass over the picture, even if it has only a few bytes.
inline constexpr int kMaxJpegScans = 100;

// The size that decode_picture() gives, from the headers alone. Throws Error unless the bytes are a JPEG,
// PNG, WebP or GIF file within the limits. The messages read well after a prefix such as "image 2: ".
PictureSize read_picture_size(std::string_view bytes);

// Decodes the first frame, turns it upright, and composites it on white. The pixels are Pillow's, except that
// 16-bit grey is scaled to 8 bits where Pillow clips it. Throws like read_picture_size(), and for a file that
// is damaged or cut short. Both functions are thread-safe.
Picture decode_picture(std::string_view bytes);

}  // namespace forerun
