#pragma once

#include "base/views.h"

// M-RoPE, in which a token has three RoPE positions: in time, in height and in width. They are equal for
// text. An image takes only as many positions as its longer edge has tokens, so later positions lag their
// indices.
namespace forerun {

struct ImageGrid {
  int index;     // of the image's first token in its sequence
  int position;  // of that token
  int lines;
  int columns;

  HOST_DEVICE int end_index() const { return index + lines * columns; }
  HOST_DEVICE int end_position() const { return position + greater(lines, columns); }
};

enum class Axis { kTime, kHeight, kWidth };

// How many of a head's frequencies follow the height and the width. They are interleaved with those of time.
struct RopeSections {
  int height = 0;
  int width = 0;

  bool operator==(const RopeSections&) const = default;

  HOST_DEVICE Axis axis_of(int pair) const {
    return pair % 3 == 1 && pair < 3 * height  ? Axis::kHeight
           : pair % 3 == 2 && pair < 3 * width ? Axis::kWidth
                                               : Axis::kTime;
  }
};

// The images of the running requests, by slot. It is empty unless the model reads images with M-RoPE.
struct ImageGrids {
  DeviceSpan<int> counts;
  DeviceTable<ImageGrid> grids;

  HOST_DEVICE int position_of(int slot, int index, Axis axis) const {
    int before = 0;  // the images that start at or before `index`
    for (int end = counts[slot]; before < end;) {
      const int middle = (before + end) / 2;
      if (grids[slot][middle].index <= index) {
        before = middle + 1;
      } else {
        end = middle;
      }
    }
    if (before == 0) return index;
    const ImageGrid image = grids[slot][before - 1];
    if (index >= image.end_index()) return image.end_position() + index - image.end_index();
    const int offset = index - image.index;
    return image.position + (axis == Axis::kHeight  ? offset / image.columns
                             : axis == Axis::kWidth ? offset % image.columns
                                                    : 0);
  }
};

}  // namespace forerun
