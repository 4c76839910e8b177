// Prepares a product for the kernels of the GPU at hand.
#include "backend/cuda/kernels.cuh"
#include "backend/cuda/product.cuh"

namespace forerun::cuda {

void matmul(Stream& stream, Matrix in, const WeightTiles& weight, RowGroups groups, Matrix out, Write write,
            ByteInputs room) {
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
                  .gate = weight.gate};
  if (!keeps_bytes(weight.precision)) return multiply(stream, product);
  const int most = lesser(ByteInputs::kBytes / in.stride, ByteInputs::kRows);
  for (RowTiles& tiles = product.tiles; tiles.skipped < in.rows; tiles.skipped += most) {
    tiles.rows = lesser(in.rows - tiles.skipped, most);
    round_to_bytes(stream, in.from(tiles.skipped).first(tiles.rows), weight.precision, room);
    product.in = {room.bytes, tiles.rows, in.cols, in.stride};
    product.out = out.from(tiles.skipped);
    multiply(stream, product);
  }
}

}  // namespace forerun::cuda
