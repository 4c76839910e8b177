// LoRA kernels that are not fused into a matmul: the shrink before one, and the adapter of an embedding. In
// prefill, the shrink is about half of an adapter's cost, and the expand in the matmul's epilogue the rest.
#include "backend/cuda/kernels.cuh"
#include "backend/cuda/product.cuh"

namespace forerun::cuda {
namespace {

struct ShrinkArgs {
  Shrink shrink;
  RowTiles tiles;
};

// The grid is (block of a cluster, row tile, tile of ranks).
template <int Eights>
__global__ void __launch_bounds__(kShrinkParts* kWarp)
    shrink_kernel(const __grid_constant__ ShrinkArgs args) {
  __shared__ ShrinkRoom<Eights> room;
  let_next_kernel_start();
  if (args.tiles.groups.starts.data != nullptr) wait_for_earlier_kernels();
  const RowSpan rows = args.tiles.find(static_cast<int>(blockIdx.y), Eights * 8);
  if (rows.first == rows.end) return wait_for_earlier_kernels();
  shrink_tile<Eights, kShrinkParts, Eights == 1 ? 6 : kShrinkChunks>(
      args.shrink, rows, static_cast<int>(blockIdx.z) * kShrinkRanks, room);
}

template <int Eights>
void launch_shrink(Stream& stream, const ShrinkArgs& args) {
  const int blocks = stream.is_hopper() ? shrink_teams(args.shrink.lora.inputs) : 1;
  stream.launch<shrink_kernel<Eights>>(
      {.grid = dim3(blocks, args.tiles.max_count(Eights * 8), args.shrink.lora.rank / kShrinkRanks),
       .threads = kShrinkParts * kWarp,
       .cluster = blocks},
      args);
}

struct AdaptRowsArgs {
  LoraView lora;
  DeviceSpan<Row> rows;
  Matrix out;
};

__global__ void adapt_rows_kernel(const __grid_constant__ AdaptRowsArgs args) {
  let_next_kernel_start();
  wait_for_earlier_kernels();
  const LoraView& lora = args.lora;
  const Token token = args.rows[static_cast<int>(blockIdx.x)].token;
  float* out = args.out.row<float>(static_cast<int>(blockIdx.x));
  for (int col = static_cast<int>(threadIdx.x); col < args.out.cols; col += static_cast<int>(blockDim.x)) {
    float sum = 0;
#pragma unroll 16
    for (int k = 0; k < lora.rank; ++k)
      sum = fmaf(to_float(lora.b[std::int64_t{token} * lora.rank + k]),
                 to_float(lora.a[k * lora.inputs + col]), sum);
    out[col] = (out[col] + sum) * (lora.gains != nullptr ? lora.gains[token] : 1);
  }
}

}  // namespace

void shrink_first(Stream& stream, const Product& product) {
  if (product.shrink.lora.rank == 0) return;
  const ShrinkArgs args{product.shrink, product.tiles};
  args.tiles.rows <= 64 * args.tiles.group_count ? launch_shrink<1>(stream, args)
                                                 : launch_shrink<4>(stream, args);
}

void adapt_embeddings(Stream& stream, const LoraView& lora, DeviceSpan<Row> rows, Matrix out) {
  stream.launch<adapt_rows_kernel>({dim3(rows.size), 1024}, AdaptRowsArgs{lora, rows, out});
}

}  // namespace forerun::cuda
