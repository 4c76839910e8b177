#pragma once

#include "image/resize.h"

namespace forerun {

// How Idefics3's processor cuts a picture into square tiles.
struct Tiling {
  int tile = 0;          // a tile's edge
  int longest_edge = 0;  // the picture is first scaled, up or down, to this
  bool splits = true;    // if false, the whole picture is squeezed into one tile
  Filter filter = Filter::kLanczos;

  // The rows and columns of tiles, or 0 x 0 if the picture is not split. One more tile, the last, always
  // shows the whole picture.
  PictureSize grid_of(PictureSize picture) const;
  std::vector<Picture> cut(const Picture& picture) const;
};

}  // namespace forerun
