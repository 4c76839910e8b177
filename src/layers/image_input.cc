#include "layers/image_input.h"

namespace forerun {

ImageInput::ImageInput(Arena& arena, const ImageInputConfig& config, int max_rows)
    : config_(config), found_(arena.span<ImageRow>(max_rows)) {
  if (!config.is_bidirectional) return;
  for (Batch* batch : {&widened_, &windowed_})
    *batch = {.rows = arena.span<Row>(max_rows), .near_cells = arena.table<int>(max_rows, kNearKeys)};
}

void ImageInput::find_rows(Forward& f, const ImageRows& images) {
  features_ = images.features;
  replace_placeholders(f, images);
  if (!config_.is_bidirectional) return;
  // The result has no prefill_rows, since a GPU's kernel for those expects consecutive positions.
  const auto widen = [&](const Batch& batch, Batch& own) {
    own = {.runs = batch.runs,
           .rows = {own.rows.data, batch.rows.size},
           .near_cells = own.near_cells,
           .blocks = batch.blocks};
    f.enqueue(SeeWholeImagesOp{found_, batch, own});
    return &own;
  };
  f.whole_images = widen(f.batch, widened_);
  if (f.workspace.sharded) f.workspace.sharded->lay_out(widened_, f.caches, true);
  if (f.workspace.windowed.rows.size > 0)
    f.windowed_whole_images = widen(f.in_window_blocks(f.batch), windowed_);
}

void ImageInput::place(const Forward& f, int layers, Matrix residual) const {
  if (layers > config_.deepstack) return;
  f.enqueue(PlaceImageRowsOp{found_, features_.part(layers, residual.cols), residual,
                             layers == 0 ? Write::kStore : Write::kAdd});
}

}  // namespace forerun
