#include "backend/cuda/cuda_backend.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

#include "backend/arena.h"
#include "backend/cuda/attention.cuh"
#include "backend/cuda/host/host_matmuls.cuh"
#include "backend/cuda/kernels.cuh"
#include "backend/cuda/packer.cuh"
#include "base/option_error.h"

namespace forerun::cuda {
namespace {

cudaDeviceProp describe_gpu(int device) {
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, device), "to describe the GPU");
  return properties;
}

std::size_t id_of(const cudaDeviceProp& gpu) {
  return std::hash<std::string_view>()({gpu.uuid.bytes, sizeof gpu.uuid.bytes});
}

class Event final : public Fence {
 public:
  explicit Event(Stream& stream, unsigned flags = cudaEventDisableTiming) : stream_(stream) {
    check(cudaEventCreateWithFlags(&event_, flags), "to create an event");
  }
  ~Event() override { cudaEventDestroy(event_); }
  Event(const Event&) = delete;
  Event& operator=(const Event&) = delete;

  void record() override { check(cudaEventRecord(event_, stream_.handle()), "to record an event"); }
  void wait() override { stream_.wait_for(event_); }

  double seconds_since(const Event& start) const {
    float milliseconds = 0;
    check(cudaEventElapsedTime(&milliseconds, start.event_, event_), "to time a round");
    return milliseconds / 1e3;
  }

 private:
  Stream& stream_;
  cudaEvent_t event_ = nullptr;
};

class EventTimer final : public DeviceTimer {
 public:
  explicit EventTimer(Stream& stream) : start_(stream, cudaEventDefault), stop_(stream, cudaEventDefault) {}

  void start() override { start_.record(); }
  void stop() override { stop_.record(); }
  double seconds() const override { return stop_.seconds_since(start_); }

 private:
  Event start_;
  Event stop_;
};

// Copies from pageable memory may wait for the stream, so uploads alternate between two pinned buffers.
class Uploader {
 public:
  explicit Uploader(Stream& stream) : stream_(stream.handle()), drained_{Event(stream), Event(stream)} {}

  void upload(char* device, const char* host, std::size_t bytes) {
    for (std::size_t done = 0, piece = 0; done < bytes; done += piece) {
      piece = std::min(bytes - done, kHalfBytes);
      if (used_ + piece > kHalfBytes) {
        drained_[half_].record();
        half_ = 1 - half_;
        drained_[half_].wait();
        used_ = 0;
      }
      char* staged = static_cast<char*>(pinned_.get()) + half_ * kHalfBytes + used_;
      std::memcpy(staged, host + done, piece);
      check(cudaMemcpyAsync(device + done, staged, piece, cudaMemcpyHostToDevice, stream_), "to upload");
      used_ += round_up<std::size_t>(piece, 16);
    }
  }

 private:
  static constexpr std::size_t kHalfBytes = 4 << 20;

  cudaStream_t stream_;
  std::array<Event, 2> drained_;
  Memory pinned_ = allocate_pinned(2 * kHalfBytes);
  int half_ = 0;
  std::size_t used_ = 0;
};

class CudaBackend final : public Backend {
 public:
  CudaBackend(int threads, int device, TwelveBits twelve_bits)
      : stream_(device), packer_(threads, device, twelve_bits), host_(stream_, threads) {}
  ~CudaBackend() override { stream_.finish(); }

  const BackendTraits& traits() const override { return traits_; }
  std::unique_ptr<Ceilings> ceilings() override { return make_ceilings(stream_); }
  std::unique_ptr<Meter> meter() override { return make_meter(stream_); }

  // An integrated GPU shares the host's memory. There CUDA counts the reclaimable page cache as used.
  std::size_t free_memory() const override {
    return gpu_.integrated != 0 ? free_host_memory() : memory().free;
  }
  std::size_t total_memory() const override { return memory().total; }
  std::size_t matmul_scratch_bytes() const override { return arena_.bytes() + host_.scratch_bytes(); }

  Memory allocate(std::size_t bytes) override {
    stream_.make_current();
    Memory memory = allocate_device(bytes);
    if (bytes > 0) check(cudaMemsetAsync(memory.get(), 0, bytes, stream_.handle()), "to clear memory");
    return memory;
  }
  std::unique_ptr<Offloader> offloader(const OffloadLayout& layout) override {
    return make_offloader(stream_, layout);
  }
  Memory allocate_download_target(std::size_t bytes) override { return allocate_pinned(bytes); }

  std::size_t packed_bytes(const WeightSource& source) const override {
    return source.placement == Placement::kDevice ? packer_.packed_bytes(source) : host_.packed_bytes(source);
  }
  HostWeights* host_weights() override { return &host_; }
  std::unique_ptr<Weight> pack(const WeightSource& source) override {
    if (source.placement != Placement::kDevice) return host_.pack(source);
    if (keeps_bytes(source.precision) && scratch_.quantized.bytes == nullptr)
      scratch_.quantized = {arena_.span<std::uint8_t>(ByteInputs::kBytes).data,
                            arena_.span<float>(ByteInputs::kRows).data};
    if (!source.lora.empty() && scratch_.shrunk.values == nullptr)
      scratch_.shrunk = {arena_.span<Bf16>(ShrunkInputs::kValues).data,
                         arena_.span<Bf16>(2 * ShrunkInputs::kPolledValues).data};
    std::unique_ptr<WeightTiles> weight = packer_.pack(source);
    if (weight->halves[0] && scratch_.halves == nullptr)
      scratch_.halves = arena_.span<float>(2 * MatmulScratch::kHalfValues).data;
    if (const std::size_t bytes = weight->bf16_scratch_bytes(); bytes > 0 && stream_.is_hopper()) {
      if (bytes > bf16_scratch_bytes_) bf16_scratch_ = arena_.raw(bf16_scratch_bytes_ = std::bit_ceil(bytes));
      weight->bf16_scratch = bf16_scratch_;
    }
    return weight;
  }

  void upload(void* device, const void* host, std::size_t bytes) override {
    FORERUN_CHECK(!is_capturing_);
    stream_.enter(Part::kBetween);
    uploader_.upload(static_cast<char*>(device), static_cast<const char*>(host), bytes);
  }
  void download(void* target, const void* device, std::size_t bytes) override {
    FORERUN_CHECK(!is_capturing_);
    stream_.enter(Part::kBetween);
    check(cudaMemcpyAsync(target, device, bytes, cudaMemcpyDeviceToHost, stream_.handle()), "to download");
  }
  std::unique_ptr<Fence> make_fence() override { return std::make_unique<Event>(stream_); }
  std::unique_ptr<DeviceTimer> make_timer() override { return std::make_unique<EventTimer>(stream_); }

  Graph capture(const std::function<void()>& enqueue_ops) override {
    stream_.enter(Part::kBetween);
    check(cudaStreamBeginCapture(stream_.handle(), cudaStreamCaptureModeRelaxed), "to begin a graph");
    is_capturing_ = true;
    host_.begin_capture();
    enqueue_ops();
    const int host_jobs = host_.end_capture();
    is_capturing_ = false;
    stream_.enter(Part::kBetween);
    cudaGraph_t graph = nullptr;
    check(cudaStreamEndCapture(stream_.handle(), &graph), "to end a graph");
    cudaGraphExec_t runnable = nullptr;
    const cudaError_t status = cudaGraphInstantiate(&runnable, graph);
    cudaGraphDestroy(graph);
    check(status, "to build a graph");
    return [this, host_jobs, owned = std::shared_ptr<CUgraphExec_st>(runnable, cudaGraphExecDestroy)] {
      stream_.enter(Part::kBetween);
      host_.expect_jobs(host_jobs);
      check(cudaGraphLaunch(owned.get(), stream_.handle()), "to launch a graph");
    };
  }

  std::unique_ptr<Link> link(int rank, int size, Link& hosts) override {
    return make_link(stream_, rank, size, hosts);
  }

  int head_stride(Heads heads) const override {
    const int max_group = heads.head_dim > kMaxTiledHeadDim ? kFewLines : kTileLines;
    if (heads.head_dim > kMaxHeadDim || heads.group() > max_group) {
      throw OptionError("the model has heads of width " + std::to_string(heads.head_dim) + " in groups of " +
                        std::to_string(heads.group()) + ", and the CUDA back end takes at most 512 and " +
                        std::to_string(max_group) + "; use --device cpu");
    }
    return round_up(heads.head_dim, 64);
  }
  void check_mla(const MlaShape& shape) const override {
    if (shape.key_width() > kMaxMlaKeyWidth)
      throw OptionError("the latent keys are wider than the CUDA back end's 576; use --device cpu");
    if (shape.index_head_dim > kMaxIndexHeadDim || shape.index_heads > kMaxIndexHeads)
      throw OptionError(
          "the indexer has more than the CUDA back end's 128 heads of width 256; use --device cpu");
  }
  std::size_t attention_scratch_bytes(Heads heads, const AttentionSpace& space) const override {
    return cuda::attention_scratch_bytes(stream_, heads, space);
  }
  std::size_t sample_scratch_bytes(int vocabulary) const override {
    return stream_.multiprocessors() * SampleScratch::bytes(vocabulary);
  }

  void enqueue(const Op& op) override {
    std::visit(
        [&]<class T>(const T& own) {
          if constexpr (requires { run(stream_, own, scratch_); }) {
            multiply(own);
          } else if constexpr (PortableOp<T> && !HasOwnKernel<T>) {
            launch_portable(stream_, op);
          } else {
            run(stream_, own);
          }
        },
        op);
  }

  void use_stream(void* handle, bool is_settled) override {
    stream_.borrow(static_cast<cudaStream_t>(handle), is_settled);
  }

 private:
  static bool has_host_arithmetic(const MatmulOp& op) { return op.weight.placement != Placement::kDevice; }

  void multiply(const MatmulOp& op) {
    has_host_arithmetic(op) ? host_.multiply(op) : run(stream_, op, scratch_);
  }
  // A norm or the routing, and then a matmul.
  void multiply(const auto& op) {
    const auto& [first, matmul] = op;
    if (!has_host_arithmetic(matmul)) return run(stream_, op, scratch_);
    run(stream_, first);
    host_.multiply(matmul);
  }

  struct MemoryInfo {
    std::size_t free;
    std::size_t total;
  };

  MemoryInfo memory() const {
    stream_.make_current();
    MemoryInfo info{};
    check(cudaMemGetInfo(&info.free, &info.total), "to report its memory");
    return info;
  }

  Stream stream_;
  cudaDeviceProp gpu_ = describe_gpu(stream_.device());
  bool is_capturing_ = false;
  Uploader uploader_{stream_};
  Packer packer_;
  HostMatmuls host_;
  Arena arena_{*this};
  MatmulScratch scratch_{};
  void* bf16_scratch_ = nullptr;  // the largest scratch for WeightTiles::bf16_scratch so far
  std::size_t bf16_scratch_bytes_ = 0;
  BackendTraits traits_{.name = "cuda",
                        .detail = gpu_.name + std::string(stream_.is_hopper() ? "" : ", sm_80 kernels"),
                        .arithmetic = stream_.is_hopper() ? "Hopper" : "sm_80",
                        .activations = DType::kBf16,
                        .queries = DType::kBf16,
                        .round_mode = RoundMode::kAhead,
                        .host_visible_memory = false,
                        .cheap_rows = stream_.is_hopper() ? 128 : 32,
                        .prefill_chunk = 2048,
                        .max_batch = 256,
                        .drafters = Precision::kInt8,
                        .memory_id = id_of(gpu_),
                        .has_fp8 = stream_.is_hopper(),
                        .large_chunk = 11 * kLargeChunkStep,
                        .has_own_memory = gpu_.integrated == 0};
};

}  // namespace
}  // namespace forerun::cuda

namespace forerun {

std::optional<GpuProblem> find_gpu_problem() {
  int count = 0;
  if (const cudaError_t status = cudaGetDeviceCount(&count); status != cudaSuccess) {
    int driver = 0;
    cudaDriverGetVersion(&driver);
    if (driver == 0 || status == cudaErrorNoDevice)
      return GpuProblem{false, "this machine has no NVIDIA GPU or no driver for it"};
    return GpuProblem{true, std::string("CUDA does not start: ") + cudaGetErrorString(status)};
  }
  const cudaDeviceProp gpu = cuda::describe_gpu(0);
  if (gpu.major >= 8) return std::nullopt;
  return GpuProblem{
      true,
      std::string("the CUDA back end needs compute capability 8.0 or later (A100, RTX 30), and this is ") +
          gpu.name};
}

std::unique_ptr<Backend> make_cuda_backend(int threads, int index, TwelveBits twelve_bits) {
  if (const auto problem = find_gpu_problem())
    throw OptionError("cannot use the GPU: " + problem->reason + "; use --device cpu");
  int count = 0;
  cuda::check(cudaGetDeviceCount(&count), "to count the GPUs");
  return std::make_unique<cuda::CudaBackend>(threads, index % count, twelve_bits);
}

}  // namespace forerun
