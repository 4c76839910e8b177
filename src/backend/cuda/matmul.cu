// MatmulOp: quantises the inputs if needed, and calls the kernels for this GPU's architecture.
#include <utility>

#include "backend/cuda/kernels.cuh"
#include "backend/cuda/product.cuh"

namespace forerun::cuda {

void norm_first(Stream& stream, Product& product) {
  if (product.has_norm()) run(stream, std::exchange(product.norm, {}));
}

void matmul(Stream& stream, const MatmulOp& op, const RmsNormOp& norm, ByteInputs quantized,
            ShrunkInputs shrunk) {
  const Matrix in = op.in;
  const auto& weight = static_cast<const WeightTiles&>(op.weight);
  const auto multiply = stream.is_hopper() ? multiply_on_hopper : multiply_on_ampere;
  const Epilogue ungated = op.write == Write::kAdd ? Epilogue::kAdd : Epilogue::kStore;
  Product product{.in = {in.data, in.rows, in.cols, in.stride},
                  .weights = weight.view(),
                  .strips = weight.strips(),
                  .bias = weight.bias(),
                  .weight_scales = weight.scales(),
                  .row_scales = quantized.scales,
                  .out = op.out,
                  .epilogue = weight.gated ? Epilogue::kGate : ungated,
                  .tiles = {op.groups, weight.groups, in.rows},
                  .gate = weight.gate,
                  .shrink = {in, weight.lora(), shrunk.values},
                  .polled = shrunk.polled,
                  .bf16_scratch = weight.bf16_scratch,
                  .norm = norm};
  const bool rounds = keeps_bytes(weight.precision);
  const int rank = weight.lora().rank;
  const bool is_plain_norm = norm.norm.scale != nullptr && norm.norm.shift == nullptr &&
                             norm.rows.from.data == nullptr && norm.rows.to.data == nullptr;
  if (rounds || rank > 0 || weight.groups > 1 || in.rows > kMaxNormedRows || !is_plain_norm ||
      !stream.is_hopper())
    norm_first(stream, product);
  int max_rows = in.rows;
  if (rounds) max_rows = lesser(ByteInputs::kBytes / in.stride, ByteInputs::kRows);
  if (rank > 0) max_rows = lesser(max_rows, lesser(ShrunkInputs::kValues / rank, ShrunkInputs::kRows));
  for (RowTiles& tiles = product.tiles; tiles.skipped < in.rows; tiles.skipped += max_rows) {
    tiles.rows = lesser(in.rows - tiles.skipped, max_rows);
    const Matrix part = in.from(tiles.skipped).first(tiles.rows);
    product.shrink.in = part;
    if (rounds) round_to_bytes(stream, part, weight.precision, quantized);
    product.in = {rounds ? quantized.bytes : part.data, tiles.rows, in.cols, in.stride};
    product.out = op.out.from(tiles.skipped);
    multiply(stream, product);
  }
}

}  // namespace forerun::cuda
