// The far keys of GQA with heads of 512, for long runs, with the arithmetic of attention_large_head.cu. A job
// is a tile of rows for one KV head.
#include "backend/cuda/far_lines.cuh"
#include "backend/cuda/hopper/attention_512.cuh"

namespace forerun::cuda {
namespace staged {
namespace {

class LargeHeadJob {
 public:
  struct Args {
    AttentionArgs attention;
    int row_tiles;
  };
  static constexpr int kKeyWidth = kMaxHeadDim;
  static constexpr int kSliceSteps = kLargeHeadSlice / 16;
  static constexpr bool kKeysAreValues = false;

  HOST_DEVICE static int count(const Args& args) { return args.row_tiles * args.attention.cache.heads.kv; }
  __device__ static float4* fold_scratch(const Args& args) { return args.attention.folds; }
  __device__ static Softmax first_softmax(const Args& /*args*/, int /*index*/, int /*which*/) { return {}; }

  __device__ LargeHeadJob(const Args& args, int index)
      : args_(args.attention),
        rows_(args_, index % args.row_tiles, index / args.row_tiles),
        walk_(rows_.walk(args_)),
        lines_{rows_.line(args_, own_line(0)), rows_.line(args_, own_line(1))} {}

  __device__ bool goes_on() const { return walk_.goes_on(); }
  __device__ bool ends_segment() const { return walk_.ends_segment(); }
  __device__ void advance() { walk_.advance(); }

  __device__ static int width() { return kKeyWidth; }
  __device__ static int value_offset() { return kBlockTokens * kKeyWidth; }
  __device__ float scale() const { return args_.scale; }

  __device__ const Bf16* key(int i) const {
    const int key = walk_.key + i;
    if (key < walk_.begin || key >= walk_.end) return nullptr;
    return args_.cache.keys(args_.batch.blocks[rows_.run.slot][key / kBlockTokens], rows_.kv_head) +
           key % kBlockTokens * kKeyWidth;
  }

  __device__ int2 seen(int which) const {
    const far::Line& line = lines_[which];
    return line.row < 0 ? int2{0, kTileKeys} : int2{line.begin - walk_.key, line.end - walk_.key};
  }

  // Each warp copies its own 16 lines.
  __device__ void load_queries(Lines<kTileKeys, kKeyWidth> to) const {
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const int row = __shfl_sync(kWholeWarp, lines_[i / 8].row, i % 8 * 4);
      const int head = __shfl_sync(kWholeWarp, lines_[i / 8].head, i % 8 * 4);
      const Bf16* from = args_.queries.row<Bf16>(max(row, 0)) + head * kKeyWidth;
#pragma unroll
      for (int piece = lane(), j = 0; j < 2; ++j, piece += kWarp)
        copy_async(to.at(group_thread() / kWarp * 16 + i, piece), from + 8 * piece, row >= 0);
    }
    commit_copies();
    await_copies<0>();
  }

  __device__ void finish(const RunningMix<kOwnValues>& mix, int first) const {
    far::store_part<kKeyWidth>(args_, lines_, 0, first, mix);
  }

 private:
  const AttentionArgs& args_;
  far::RowTile<kTileLines> rows_;
  far::Walk<> walk_;
  far::Line lines_[2];
};

}  // namespace
}  // namespace staged

void attend_large_head_wide(Stream& stream, const AttentionArgs& args) {
  staged::launch<staged::LargeHeadJob>(stream, {args, row_tiles(args, kTileLines)});
}

}  // namespace forerun::cuda
