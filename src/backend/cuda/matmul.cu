// MatmulOp: quantises the inputs if needed, and calls the kernels for this GPU's architecture.
#include "backend/cuda/kernels.cuh"
#include "backend/cuda/product.cuh"

namespace forerun::cuda {

void matmul(Stream& stream, Matrix in, const WeightTiles& weight, RowGroups groups, Matrix out, Write write,
            ByteInputs room, ShrunkInputs shrunk) {
  const auto multiply = stream.is_hopper() ? multiply_on_hopper : multiply_on_ampere;
  const Epilogue ungated = write == Write::kAdd ? Epilogue::kAdd : Epilogue::kStore;
  Product product{.in = {in.data, in.rows, in.cols, in.stride},
                  .weights = weight.view(),
                  .strips = weight.strips(),
                  .bias = weight.bias(),
                  .weight_scales = weight.scales(),
                  .row_scales = room.scales,
                  .out = out,
                  .epilogue = weight.gated ? Epilogue::kGate : ungated,
                  .tiles = {groups, weight.groups, in.rows},
                  .gate = weight.gate,
                  .shrink = {in, weight.lora(), shrunk.values},
                  .polled = shrunk.polled};
  const bool rounds = keeps_bytes(weight.precision);
  const int rank = weight.lora().rank;
  int most = in.rows;
  if (rounds) most = lesser(ByteInputs::kBytes / in.stride, ByteInputs::kRows);
  if (rank > 0) most = lesser(most, lesser(ShrunkInputs::kValues / rank, ShrunkInputs::kRows));
  for (RowTiles& tiles = product.tiles; tiles.skipped < in.rows; tiles.skipped += most) {
    tiles.rows = lesser(in.rows - tiles.skipped, most);
    const Matrix part = in.from(tiles.skipped).first(tiles.rows);
    product.shrink.in = part;
    if (rounds) round_to_bytes(stream, part, weight.precision, room);
    product.in = {rounds ? room.bytes : part.data, tiles.rows, in.cols, in.stride};
    product.out = out.from(tiles.skipped);
    multiply(stream, product);
  }
}

}  // namespace forerun::cuda
