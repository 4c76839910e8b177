#pragma once

#include "ops/operands.h"
#include "ops/row_math.h"
#include "ops/team.h"
#include "state/batch.h"

// The portable ops that bring a vision tower's rows into the text model's forward pass.
namespace forerun {

// The images of one batch.
struct ImageRows {
  DeviceSpan<ImageRun> runs;
  DeviceSpan<int> sources;  // for each position of the runs: its row of `features`, or -1 for a line break
  Matrix features;
};

// The image feature, if any, for one row of the batch.
struct ImageRow {
  int source;  // as in ImageRows, and -1 for text
  int last;    // the last position of its run, or its own for text
};

// One item is a row of the batch.
struct FindImageRowsOp {
  ImageRows images;
  Batch batch;
  Token stand_in;  // unless it is -1, the embedding tables read it in place of a placeholder
  DeviceSpan<ImageRow> found;

  int items() const { return batch.rows.size; }

  HOST_DEVICE void operator()(int row) const {
    Row& own = batch.rows[row];
    found[row] = {-1, own.position};
    for (int i = 0; i < images.runs.size && own.run >= 0; ++i) {
      const ImageRun run = images.runs[i];
      const int offset = own.position - run.position;
      if (run.slot != batch.runs[own.run].slot || offset < 0 || offset >= run.count) continue;
      found[row] = {images.sources[run.first_source + offset], run.position + run.count - 1};
      if (stand_in >= 0) own.token = stand_in;
    }
  }
};

// Copies a batch for attention in both directions within each image. An image's row sees up to the image's
// last key, while its sliding window starts where it did. One item is a row.
struct SeeWholeImagesOp {
  DeviceSpan<ImageRow> found;
  Batch batch;
  Batch widened;

  int items() const { return batch.rows.size; }

  HOST_DEVICE void operator()(int row) const {
    const Row own = batch.rows[row];
    if (found[row].source < 0) {
      widened.rows[row] = own;
      for (int j = 0; j < kNearKeys; ++j) widened.near_cells[row][j] = batch.near_cells[row][j];
      return;
    }
    lay_out_chain_row(widened, row, own.run, batch.runs[own.run].slot, found[row].last, own.token);
    widened.rows[row].extra_keys = found[row].last - own.position;
  }
};

// Stores the features in the images' rows of the residual stream, or adds them. One item is a row.
struct PlaceImageRowsOp {
  DeviceSpan<ImageRow> found;
  Matrix features;
  Matrix residual;
  Write write;

  int items() const { return residual.rows; }

  HOST_DEVICE void operator()(auto& team, int row) const {
    const int source = found[row].source;
    float* own = residual.row<float>(row);
    for (int col = team.rank(); col < residual.cols && source >= 0; col += team.size())
      own[col] = (write == Write::kAdd ? own[col] : 0) + load(features, source, col);
  }
};

}  // namespace forerun
