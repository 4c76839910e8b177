// Chooses a matmul's schedule.
#include "backend/cuda/matmul_kernel.cuh"

namespace forerun::cuda {
namespace tiled {
namespace {

// In the weight's type.
struct Inputs {
  void* data;
  int rows;
  int cols;
  int stride;
};

// Enough for about two blocks on each of an H100's multiprocessors, with at least two tiles each. The GPU at
// hand has no say, since the segments decide the bits.
int segments_of(const WeightTiles& weight) {
  const int strips = weight.strips() * lesser(weight.groups, 8);  // about so many experts serve a row
  int segments = 1;
  while (segments < kMaxSegments && strips * segments < 256 && weight.view().depth_tiles >= 4 * segments)
    segments *= 2;
  return segments;
}

// Three blocks of few rows fit a multiprocessor, so the next kernel's weights arrive while this one ends. A
// short segment is fetched whole before its inputs exist, and a block that is alone fetches as much.
int stages_for(int rows, Schedule order, int tiles, bool is_alone) {
  if (order == Schedule::kInTurn) return 6;
  if (rows <= 32 && (tiles <= 5 || is_alone)) return lesser(tiles, 5);
  return lesser(rows <= 16 ? 4 : 3, tiles);
}

// Early tiles that are all asked for at once hold up the loads of the short kernels before. The memory gives
// a tile in about 10 cycles. Blocks that do not all start together are not early.
int pace_for(int blocks, int multiprocessors) {
  return blocks * (blocks <= multiprocessors ? 16 : blocks <= 3 * multiprocessors ? 7 : 0);
}

CUtensorMap describe_rows(Inputs in, int element_bytes, int tile_rows) {
  static const auto encode = [] {
    void* function = nullptr;
    check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault),
          "to reach its driver");
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
  }();
  const cuuint64_t extent[] = {static_cast<cuuint64_t>(in.cols), static_cast<cuuint64_t>(in.rows)};
  const cuuint64_t stride[] = {static_cast<cuuint64_t>(in.stride) * element_bytes};
  const cuuint32_t box[] = {static_cast<cuuint32_t>(kLineBytes / element_bytes),
                            static_cast<cuuint32_t>(tile_rows)};
  const cuuint32_t step[] = {1, 1};
  CUtensorMap map;
  const CUresult status =
      encode(&map, element_bytes == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, 2,
             in.data, extent, stride, box, step, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  FORERUN_CHECK(status == CUDA_SUCCESS);
  return map;
}

template <Precision Format, int Rows, Schedule Order = Schedule::kSpread>
void launch(Stream& stream, Inputs in, const WeightTiles& weight, Args args) {
  using S = Shape<Format, Rows>;
  const int cluster = Order == Schedule::kSpread ? args.segments : 1;
  constexpr int kInboxStages = ceil_div<int>(Rows * kTileCols * sizeof(float), S::kStageBytes);
  const dim3 grid(cluster, args.tiles.most(Rows), weight.strips());
  const auto blocks = static_cast<int>(grid.x * grid.y * grid.z);
  const bool is_alone = blocks <= stream.multiprocessors();
  args.stages =
      greater(stages_for(Rows, Order, ceil_div(args.weights.depth_tiles, cluster), is_alone), kInboxStages);
  if (Rows <= 32 && weight.groups == 1) args.pace = pace_for(blocks, stream.multiprocessors());
  args.in = describe_rows(in, bits_in(Format) / 8, Rows);
  stream.launch<matmul_kernel<S, Order>>({.grid = grid,
                                          .threads = kThreads,
                                          .shared_bytes = args.stages * S::kStageBytes + S::kTailBytes,
                                          .cluster = cluster},
                                         args);
}

template <Precision Format>
void multiply(Stream& stream, Inputs in, const WeightTiles& weight, const Args& args) {
  // Uneven groups get tiles of twice their mean.
  const int rows = (args.tiles.groups.starts.data != nullptr ? 2 : 1) * args.tiles.all_rows / weight.groups;
  if (rows <= 8) return launch<Format, 8>(stream, in, weight, args);
  if (rows <= 16) return launch<Format, 16>(stream, in, weight, args);
  if (rows <= 32) return launch<Format, 32>(stream, in, weight, args);
  // FP8 has one more set of sums, and no registers for more rows.
  if (rows <= 64 || Format == Precision::kFp8) return launch<Format, 64>(stream, in, weight, args);
  if constexpr (Format != Precision::kFp8) {
    const bool fills_gpu = weight.strips() * ceil_div(in.rows, 128) >= stream.multiprocessors() * 3 / 4;
    if (args.segments > 1 && fills_gpu)
      return launch<Format, 128, Schedule::kInTurn>(stream, in, weight, args);
    launch<Format, 128>(stream, in, weight, args);
  }
}

}  // namespace
}  // namespace tiled

void matmul(Stream& stream, Matrix in, const WeightTiles& weight, RowGroups groups, Matrix out, Write write,
            ByteInputs room) {
  using namespace tiled;
  const Epilogue ungated = write == Write::kAdd ? Epilogue::kAdd : Epilogue::kStore;
  Args args{.weights = weight.view(),
            .bias = weight.bias(),
            .weight_scales = weight.scales(),
            .row_scales = room.scales,
            .out = out,
            .epilogue = weight.gated ? Epilogue::kGate : ungated,
            .segments = segments_of(weight),
            .tiles = {groups, weight.groups, in.rows}};
  if (weight.precision == Precision::kBf16)
    return multiply<Precision::kBf16>(stream, {in.data, in.rows, in.cols, in.stride}, weight, args);
  const int most = lesser(ByteInputs::kBytes / in.stride, ByteInputs::kRows);
  for (RowTiles& tiles = args.tiles; tiles.skipped < in.rows; tiles.skipped += most) {
    tiles.rows = lesser(in.rows - tiles.skipped, most);
    args.out = out.from(tiles.skipped);
    round_to_bytes(stream, in.from(tiles.skipped).first(tiles.rows), weight.precision, room);
    const Inputs rounded{room.bytes, tiles.rows, in.cols, in.stride};
    weight.precision == Precision::kFp8 ? multiply<Precision::kFp8>(stream, rounded, weight, args)
                                        : multiply<Precision::kW8A8>(stream, rounded, weight, args);
  }
}

}  // namespace forerun::cuda
