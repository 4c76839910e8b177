// The matmul ops: quantises the inputs if needed, and calls the kernels for this GPU's architecture.
#include <utility>

#include "backend/cuda/kernels.cuh"
#include "backend/cuda/product.cuh"

namespace forerun::cuda {
namespace {

constexpr int kGateThreads = 256;

const WeightTiles& tiles_of(const MatmulOp& op) { return static_cast<const WeightTiles&>(op.weight); }

Product product_of(const MatmulOp& op, const MatmulScratch& scratch) {
  const Matrix in = op.in;
  const WeightTiles& weight = tiles_of(op);
  const Epilogue ungated = op.write == Write::kAdd ? Epilogue::kAdd : Epilogue::kStore;
  return {.in = {in.data, in.rows, in.cols, in.stride},
          .weights = weight.view(),
          .strips = weight.strips(),
          .bias = weight.bias(),
          .weight_scales = weight.scales(),
          .row_scales = scratch.quantized.scales,
          .out = op.out,
          .epilogue = weight.gated ? Epilogue::kGate : ungated,
          .tiles = {op.groups, weight.groups, in.rows},
          .gate = weight.gate,
          .shrink = {in, weight.lora(), scratch.shrunk.values},
          .polled = scratch.shrunk.polled,
          .bf16_scratch = weight.bf16_scratch,
          .has_many_rows = weight.has_many_rows};
}

// Multiplies the rows of `in` from `first` on, as many as `out` has.
void multiply_rows(Stream& stream, Product product, Matrix in, int first, Matrix out, ByteInputs quantized) {
  const bool rounds = keeps_bytes(product.weights.precision);
  const Matrix part = in.from(first).first(out.rows);
  if (rounds) round_to_bytes(stream, part, product.weights.precision, quantized);
  product.tiles.skipped = first;
  product.tiles.rows = out.rows;
  product.shrink.in = part;
  product.in = {rounds ? quantized.bytes : part.data, out.rows, in.cols, in.stride};
  product.out = out;
  stream.is_hopper() ? multiply_on_hopper(stream, product) : multiply_on_ampere(stream, product);
}

struct GateArgs {
  Gate gate;
  Matrix halves[2];
  Matrix out;
};

// The grid is (row, part of it).
__global__ void gate_kernel(const __grid_constant__ GateArgs args) {
  let_next_kernel_start();
  wait_for_earlier_kernels();
  const auto row = static_cast<int>(blockIdx.x);
  const auto col = static_cast<int>(blockIdx.y * kGateThreads + threadIdx.x);
  if (col >= args.out.cols) return;
  args.out.row<Bf16>(row)[col] =
      to_bf16(gated(args.gate, args.halves[0].row<float>(row)[col], args.halves[1].row<float>(row)[col]));
}

void multiply_halves(Stream& stream, const MatmulOp& op, const MatmulScratch& scratch) {
  const int stride = round_up(op.out.cols, kStrideUnit);
  const int max_rows = MatmulScratch::kHalfValues / stride;
  for (int first = 0; first < op.in.rows; first += max_rows) {
    GateArgs args{.gate = op.weight.gate,
                  .out = op.out.from(first).first(lesser(op.in.rows - first, max_rows))};
    for (int half = 0; half < 2; ++half) {
      args.halves[half] = {scratch.halves + half * MatmulScratch::kHalfValues, DType::kF32, args.out.rows,
                           op.out.cols, stride};
      const MatmulOp own{op.in, *tiles_of(op).halves[half], {}, Write::kStore, op.groups};
      multiply_rows(stream, product_of(own, scratch), op.in, first, args.halves[half], {});
    }
    stream.launch<gate_kernel>({dim3(args.out.rows, ceil_div(op.out.cols, kGateThreads)), kGateThreads},
                               args);
  }
}

// Whether Hopper's few-row kernel can also run the norm or the routing before this weight's matmul.
bool can_fuse(const Stream& stream, const WeightTiles& weight) {
  return stream.is_hopper() && !keeps_bytes(weight.precision) && weight.lora().rank == 0 && !weight.halves[0];
}

void matmul(Stream& stream, const MatmulOp& op, const RmsNormOp& norm, const MatmulScratch& scratch) {
  const WeightTiles& weight = tiles_of(op);
  Product product = product_of(op, scratch);
  product.norm = norm;
  const bool is_plain_norm = norm.norm.scale != nullptr && norm.norm.shift == nullptr &&
                             norm.rows.from.data == nullptr && norm.rows.to.data == nullptr;
  if (!can_fuse(stream, weight) || weight.groups > 1 || op.in.rows > kMaxNormedRows || !is_plain_norm)
    norm_first(stream, product);
  if (weight.halves[0]) return multiply_halves(stream, op, scratch);
  int max_rows = op.in.rows;
  if (keeps_bytes(weight.precision)) max_rows = lesser(ByteInputs::kBytes / op.in.stride, ByteInputs::kRows);
  if (const int rank = weight.lora().rank; rank > 0)
    max_rows = lesser(max_rows, lesser(ShrunkInputs::kValues / rank, ShrunkInputs::kRows));
  for (int first = 0; first < op.in.rows; first += max_rows)
    multiply_rows(stream, product, op.in, first,
                  op.out.from(first).first(lesser(op.in.rows - first, max_rows)), scratch.quantized);
}

}  // namespace

void norm_first(Stream& stream, Product& product) {
  if (product.has_norm()) run(stream, std::exchange(product.norm, {}));
}

void run(Stream& stream, const MatmulOp& op, const MatmulScratch& scratch) {
  matmul(stream, op, {}, scratch);
}

void run(Stream& stream, const NormedMatmulOp& op, const MatmulScratch& scratch) {
  matmul(stream, op.matmul, op.norm, scratch);
}

void run(Stream& stream, const RoutedMatmulOp& op, const MatmulScratch& scratch) {
  const RouterTopKOp& router = op.route.router;
  const Routing& routing = router.routing;
  // A hash table may name an expert twice in one row.
  const bool is_plain_top_k = routing.kept_groups == routing.groups && !routing.is_hashed();
  if (!can_fuse(stream, tiles_of(op.matmul)) || !is_plain_top_k || router.rows.size > kMaxRoutedRows ||
      routing.experts > kMaxRoutedExperts || routing.choices() > kMaxTopK) {
    run(stream, op.route);
    return run(stream, op.matmul, scratch);
  }
  const Matrix unsorted = op.route.permute.in;
  Product product = product_of(op.matmul, scratch);
  product.in = {unsorted.data, router.rows.size, unsorted.cols, unsorted.stride};
  product.tiles.groups.are_fresh = true;
  route_and_multiply(stream, product, {router, op.route.sort.starts.data, op.route.sort.touched.data});
}

}  // namespace forerun::cuda
