// Moves prefix-cache entries over PCIe. An entry lies in a small piece for each layer, which DMA copies
// slowly. So a kernel packs the pieces into a staging buffer, and DMA copies whole entries. Spills run on a
// second stream.
#include <sys/mman.h>

#include <future>

#include "backend/cuda/kernels.cuh"

namespace forerun::cuda {
namespace {

constexpr std::size_t kStagingBytes = 32 << 20;
constexpr std::size_t kSlabBytes = 128 << 20;
constexpr std::size_t kPieceBytes = 32 << 10;
constexpr int kMaxEntries = 256;  // of one launch
constexpr int kEntryThreads = 128;

// A part of one layer of an entry, counted in units of 16 bytes.
struct EntryPiece {
  uint4* data;  // of entry 0
  std::size_t stride;
  std::size_t offset;  // in the packed entry
  int size;
};

struct EntryArgs {
  const EntryPiece* pieces;
  uint4* staging;
  std::size_t entry_size;
  bool packs;  // else it unpacks
  int entries[kMaxEntries];
};

// The grid is (piece, entry).
__global__ void __launch_bounds__(kEntryThreads) pack_entries_kernel(const __grid_constant__ EntryArgs args) {
  const EntryPiece piece = args.pieces[blockIdx.x];
  uint4* cached = piece.data + args.entries[blockIdx.y] * piece.stride;
  uint4* packed = args.staging + blockIdx.y * args.entry_size + piece.offset;
  const uint4* __restrict__ from = args.packs ? cached : packed;
  uint4* __restrict__ to = args.packs ? packed : cached;
#pragma unroll 4
  for (int i = static_cast<int>(threadIdx.x); i < piece.size; i += kEntryThreads) to[i] = from[i];
}

using SharedEvent = std::shared_ptr<CUevent_st>;

// Marks what `stream` has queued so far.
SharedEvent mark(cudaStream_t stream) {
  cudaEvent_t event = nullptr;
  check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming | cudaEventBlockingSync),
        "to create an event");
  SharedEvent owned(event, cudaEventDestroy);
  check(cudaEventRecord(event, stream), "to record an event");
  return owned;
}

class EventSpill final : public Spill {
 public:
  // `end` is ready once all copies are queued.
  EventSpill(Stream& stream, std::shared_future<SharedEvent> end) : stream_(stream), end_(std::move(end)) {}

  bool is_done() const override {
    return end_.wait_for(std::chrono::seconds(0)) == std::future_status::ready &&
           cudaEventQuery(end_.get().get()) != cudaErrorNotReady;
  }
  void wait() const override { check(cudaEventSynchronize(end_.get().get()), "to copy KV to the host"); }
  void hold_later_ops() const override {
    stream_.enter(Part::kBetween);
    check(cudaStreamWaitEvent(stream_.handle(), end_.get().get()), "to order two streams");
  }

 private:
  Stream& stream_;
  std::shared_future<SharedEvent> end_;
};

Memory allocate_slab(const Stream& stream, std::size_t bytes) {
  const std::shared_ptr<void> pages = allocate_host(bytes, Pages::kHuge);
  madvise(pages.get(), bytes, MADV_POPULATE_WRITE);  // outside the driver, whose lock would hold up launches
  stream.make_current();
  return {pages.get(), [pages, pinning = std::shared_ptr<void>(pin(pages.get(), bytes))](void*) mutable {
            pinning.reset();
          }};
}

class CudaOffloader final : public Offloader {
 public:
  CudaOffloader(Stream& stream, const OffloadLayout& layout) : stream_(stream) {
    stream.make_current();
    int lowest = 0;
    int highest = 0;
    check(cudaDeviceGetStreamPriorityRange(&lowest, &highest), "to read the streams' priorities");
    check(cudaStreamCreateWithPriority(&side_, cudaStreamNonBlocking, highest), "to create a stream");
    // Kernels share a multiprocessor only if they ask for the same carveout; see Stream::prepare().
    check(cudaFuncSetAttribute(pack_entries_kernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                               cudaSharedmemCarveoutMaxShared),
          "to prepare a kernel");
    for (const EntryKind kind : kEntryKinds) describe(kind, layout);
    for (Memory& buffer : staging_) buffer = allocate_device(staging_bytes_);
    check(cudaStreamSynchronize(nullptr), "to upload the caches' layout");
  }
  ~CudaOffloader() override {
    stream_.finish();
    if (last_spill_.valid()) last_spill_.wait();
    cudaStreamSynchronize(side_);
    cudaStreamDestroy(side_);
  }
  CudaOffloader(const CudaOffloader&) = delete;
  CudaOffloader& operator=(const CudaOffloader&) = delete;

  void reserve(EntryKind kind, int count) override {
    Pool& pool = pools_[kind];
    for (; pool.reserved < lesser(count, pool.slots); pool.reserved += pool.slab_slots) {
      const std::size_t bytes = lesser(pool.slab_slots, pool.slots - pool.reserved) * pool.bytes;
      // Slabs are made one after the other, so the one that is needed first is ready first.
      auto make = [this, bytes, before = last_slab_] {
        if (before.valid()) before.wait();
        return allocate_slab(stream_, bytes);
      };
      pool.slabs[pool.reserved / pool.slab_slots] = last_slab_ =
          std::async(std::launch::async, std::move(make));
    }
  }

  std::span<std::byte> slot(EntryKind kind, int number) override {
    const Pool& pool = pools_[kind];
    return pool.bytes > 0 ? std::span(pool.slot(number), pool.bytes) : std::span<std::byte>();
  }

  // Queuing can block, on a full stream or while a slab is being pinned, so another thread does it.
  std::shared_ptr<const Spill> spill(std::span<const EntryMove> moves) override {
    for (const EntryMove& move : moves) reserve(move.kind, move.slot + 1);
    stream_.enter(Part::kBetween);
    auto queue = [this, start = mark(stream_.handle()), own = std::vector(moves.begin(), moves.end()),
                  before = last_spill_]() mutable {
      if (before.valid()) std::exchange(before, {}).get();
      stream_.make_current();
      check(cudaStreamWaitEvent(side_, start.get()), "to order two streams");
      copy(own, true);
      return mark(side_);
    };
    last_spill_ = std::async(std::launch::async, std::move(queue));
    return std::make_shared<EventSpill>(stream_, last_spill_);
  }

  void restore(std::span<const EntryMove> moves) override {
    for (const EntryMove& move : moves) reserve(move.kind, move.slot + 1);
    stream_.enter(Part::kBetween);
    copy(moves, false);
  }

 private:
  struct Pool {
    std::size_t bytes = 0;  // of an entry
    int slots = 0;
    int slab_slots = 1;
    std::byte* whole = nullptr;  // set if an entry is contiguous, and so needs no packing
    Memory pieces;
    int piece_count = 0;
    std::vector<std::shared_future<Memory>> slabs;
    int reserved = 0;  // slots whose slab is made, or being made

    std::byte* slot(int number) const {
      return static_cast<std::byte*>(slabs[number / slab_slots].get().get()) + number % slab_slots * bytes;
    }
  };

  void describe(EntryKind kind, const OffloadLayout& layout) {
    Pool& pool = pools_[kind];
    std::vector<EntryPiece> pieces;
    for (const CacheRegion& region : layout.regions) {
      for (int layer = 0; region.kind == kind && layer < region.layers; ++layer) {
        FORERUN_CHECK(region.bytes % sizeof(uint4) == 0);
        auto* data = static_cast<std::byte*>(region.data) + layer * region.layer_stride;
        pool.whole = pool.bytes == 0 ? data : nullptr;
        for (std::size_t done = 0; done < region.bytes; done += kPieceBytes) {
          pieces.push_back({reinterpret_cast<uint4*>(data + done), region.bytes / sizeof(uint4),
                            (pool.bytes + done) / sizeof(uint4),
                            static_cast<int>(std::min(kPieceBytes, region.bytes - done) / sizeof(uint4))});
        }
        pool.bytes += region.bytes;
      }
    }
    if (pool.bytes == 0) return;
    pool.slots = layout.slots[kind];
    pool.slab_slots = static_cast<int>(ceil_div(kSlabBytes, pool.bytes));
    pool.slabs.resize(ceil_div(pool.slots, pool.slab_slots));
    pool.pieces = copy_to_device(pieces);
    pool.piece_count = static_cast<int>(pieces.size());
    if (pool.whole == nullptr) staging_bytes_ = std::max(staging_bytes_, pool.bytes);
  }

  void copy(std::span<const EntryMove> moves, bool spills) {
    while (!moves.empty()) {
      const std::size_t bytes = pools_[moves[0].kind].bytes;  // 0 for the blocks of a model with only windows
      const std::size_t most = std::min(
          {staging_bytes_ / std::max<std::size_t>(bytes, 1), moves.size(), std::size_t{kMaxEntries}});
      std::size_t count = 1;
      while (count < most && moves[count].kind == moves[0].kind) ++count;
      if (bytes > 0) copy_some(moves.first(count), spills);
      moves = moves.subspan(count);
    }
  }

  // The moves are of one kind, and fit the staging buffer unless their entries are contiguous.
  void copy_some(std::span<const EntryMove> moves, bool spills) {
    const Pool& pool = pools_[moves[0].kind];
    const cudaStream_t on = spills ? side_ : stream_.handle();
    auto* staging = static_cast<std::byte*>(staging_[spills ? 0 : 1].get());
    const auto pack = [&] {
      if (pool.whole != nullptr) return;
      EntryArgs args{static_cast<const EntryPiece*>(pool.pieces.get()), reinterpret_cast<uint4*>(staging),
                     pool.bytes / sizeof(uint4), spills};
      for (std::size_t i = 0; i < moves.size(); ++i) args.entries[i] = moves[i].entry;
      pack_entries_kernel<<<dim3(pool.piece_count, moves.size()), kEntryThreads, 0, on>>>(args);
      check(cudaGetLastError(), "to launch a kernel");
    };
    if (spills) pack();
    for (std::size_t i = 0; i < moves.size(); ++i) {
      std::byte* device =
          pool.whole != nullptr ? pool.whole + moves[i].entry * pool.bytes : staging + i * pool.bytes;
      std::byte* host = pool.slot(moves[i].slot);
      check(cudaMemcpyAsync(spills ? host : device, spills ? device : host, pool.bytes,
                            spills ? cudaMemcpyDeviceToHost : cudaMemcpyHostToDevice, on),
            "to copy KV");
    }
    if (!spills) pack();
  }

  Stream& stream_;
  cudaStream_t side_ = nullptr;
  std::size_t staging_bytes_ = kStagingBytes;
  std::array<Memory, 2> staging_;  // for spills, and for restores
  ByKind<Pool> pools_;
  std::shared_future<Memory> last_slab_;
  std::shared_future<SharedEvent> last_spill_;
};

}  // namespace

std::unique_ptr<Offloader> make_offloader(Stream& stream, const OffloadLayout& layout) {
  return std::make_unique<CudaOffloader>(stream, layout);
}

}  // namespace forerun::cuda
