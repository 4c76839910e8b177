#pragma once

#include <string_view>

#include "image/picture.h"

namespace forerun {

// The orientation from 1 to 8 that a file's EXIF record gives, or else its XMP packet. Either may be empty.
// Damaged metadata is no error: it gives 1, which means upright.
int read_orientation(std::string_view exif, std::string_view xmp);

PictureSize upright_size(PictureSize stored, int orientation);
Picture turn_upright(Picture stored, int orientation);

}  // namespace forerun
