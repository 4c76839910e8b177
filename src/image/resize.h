#pragma once

#include "image/picture.h"

namespace forerun {

// The numbers are Pillow's, which preprocessor_config.json has as `resample`.
enum class Filter { kLanczos = 1, kBilinear = 2, kBicubic = 3 };

// Gives the same bits as Image.resize() of Pillow 13. Every edge of both sizes must be positive.
Picture resize(const Picture& picture, PictureSize size, Filter filter);

}  // namespace forerun
