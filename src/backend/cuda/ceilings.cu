// Roofline kernels that only read and only multiply, and cuBLAS to compare with.
#include <dlfcn.h>

#include <string>

#include "backend/cuda/hopper.cuh"
#include "backend/cuda/kernels.cuh"
#include "backend/cuda/warp.cuh"
#include "base/random.h"
#include "base/stopwatch.h"

namespace forerun::cuda {
namespace {

constexpr int kCeilingThreads = 256;
constexpr int kLoads = 8;
constexpr int kProductSteps = 20'000;

struct Words {
  uint4* data;
  std::uint32_t* sink;
};

// Random, as weights are: constant data draws less power and would flatter the ceiling.
__device__ uint4 random_pairs(std::uint64_t index) {
  const auto pair = [&](int i) {
    return pack_pair(random_fraction(index, 2 * i) - 0.5F, random_fraction(index, 2 * i + 1) - 0.5F);
  };
  return {pair(0), pair(1), pair(2), pair(3)};
}

__device__ std::size_t word_index(int load) {
  return (std::size_t{blockIdx.x} * kLoads + load) * kCeilingThreads + threadIdx.x;
}

__global__ void fill_kernel(Words words) {
  wait_for_earlier_kernels();
  for (int load = 0; load < kLoads; ++load) words.data[word_index(load)] = random_pairs(word_index(load));
}

__global__ void read_kernel(Words words) {
  wait_for_earlier_kernels();
  std::uint32_t checksum = 0;
#pragma unroll
  for (int load = 0; load < kLoads; ++load) {
    const uint4 word = __ldcg(words.data + word_index(load));
    checksum ^= word.x ^ word.y ^ word.z ^ word.w;
  }
  if (checksum == 1) *words.sink = checksum;
}

__global__ void __launch_bounds__(kCeilingThreads) multiply_kernel(Words words) {
  __shared__ __align__(1024) uint4 tile[kOperandBytes / 16];
  wait_for_earlier_kernels();
  for (int i = static_cast<int>(threadIdx.x); i < kOperandBytes / 16; i += kCeilingThreads)
    tile[i] = random_pairs(i);
  if constexpr (kIsHopper) fence_async_proxy();
  __syncthreads();
  const std::uint64_t operand = describe_operand(shared_address(tile));
  const uint4 own = tile[threadIdx.x];
  float sums[64];
#pragma unroll
  for (int i = 0; i < 64; ++i) sums[i] = static_cast<float>(i);  // equal sums would be computed once
  for (int step = 0; step < kProductSteps; step += 16) {
    if constexpr (kIsHopper) {
      pin(sums);
      wgmma_fence();
#pragma unroll
      for (int i = 0; i < 16; ++i) wgmma(OfBf16{}, sums, operand + i % 4 * 2, operand + i % 4 * 2, 1);
      wgmma_commit();
      wgmma_wait<0>();
    } else {
#pragma unroll
      for (int i = 0; i < 16 * 16; ++i)
        mma(reinterpret_cast<float (&)[4]>(sums[i % 16 * 4]), {own.x, own.y, own.z, own.w}, own.w, own.x);
    }
    pin(sums);
  }
  float total = 0;
#pragma unroll
  for (int i = 0; i < 64; i += 4) total += sums[i];
  if (total == 1) *words.sink = 1;
}

// cuBLAS, loaded only here and only if it is installed. Its enums are passed as ints.
class Cublas {
 public:
  explicit Cublas(cudaStream_t stream) {
    if (library_ == nullptr || call("cublasCreate_v2", &handle_) != 0) return;
    call("cublasSetStream_v2", handle_, stream);
  }
  ~Cublas() {
    if (handle_ != nullptr) call("cublasDestroy_v2", handle_);
  }
  Cublas(const Cublas&) = delete;
  Cublas& operator=(const Cublas&) = delete;

  // Square matrices of bf16, summed in fp32. Returns whether it worked.
  bool multiply(const void* a, const void* b, void* out, int size) const {
    constexpr int kTransposed = 1;
    constexpr int kSumsInFp32 = 68;
    const float one = 1;
    const float zero = 0;
    return handle_ != nullptr &&
           call("cublasGemmEx", handle_, kTransposed, 0, size, size, size, &one, a, CUDA_R_16BF, size, b,
                CUDA_R_16BF, size, &zero, out, CUDA_R_16BF, size, kSumsInFp32, -1) == 0;
  }

 private:
  template <class... Arguments>
  int call(const char* name, Arguments... arguments) const {
    return reinterpret_cast<int (*)(Arguments...)>(dlsym(library_, name))(arguments...);
  }

  void* library_ = dlopen(("libcublas.so." + std::to_string(CUDART_VERSION / 1000)).c_str(), RTLD_NOW);
  void* handle_ = nullptr;
};

class CudaCeilings final : public Ceilings {
 public:
  explicit CudaCeilings(Stream& stream) : stream_(stream) { time<fill_kernel>(kReadBlocks, 1); }

  double read_bandwidth() override { return kBytes / time<read_kernel>(kReadBlocks, 8); }

  double peak_flops() override {
    const int blocks = 2 * stream_.multiprocessors();
    constexpr int kWarpgroups = kCeilingThreads / 128;
    return 2.0 * 64 * 128 * 16 * kProductSteps * kWarpgroups * blocks / time<multiply_kernel>(blocks, 2);
  }

  // Runs for about as long as a long prefill, since the GPU's clock falls under this load.
  double library_flops() override {
    constexpr int kSize = 8192;
    constexpr std::size_t kElements = std::size_t{kSize} * kSize;
    auto* data = static_cast<Bf16*>(data_.get());
    const auto multiply = [&] {
      return cublas_.multiply(data, data + kElements, data + 2 * kElements, kSize);
    };
    return multiply() ? 2.0 * kElements * kSize / seconds_of(multiply, 128) : 0;
  }

 private:
  static constexpr std::size_t kBytes = std::size_t{4} << 30;
  static constexpr int kReadBlocks = kBytes / (kCeilingThreads * kLoads * sizeof(uint4));

  double seconds_of(auto enqueue, int repeats) {
    check(cudaStreamSynchronize(stream_.handle()), "before a measurement");
    const Stopwatch watch;
    for (int i = 0; i < repeats; ++i) enqueue();
    check(cudaStreamSynchronize(stream_.handle()), "in a measurement");
    return watch.seconds() / repeats;
  }

  template <auto Kernel>
  double time(int blocks, int repeats) {
    const Words words{static_cast<uint4*>(data_.get()), static_cast<std::uint32_t*>(sink_.get())};
    return seconds_of([&] { stream_.launch<Kernel>({dim3(blocks), kCeilingThreads}, words); }, repeats);
  }

  Stream& stream_;
  Cublas cublas_{stream_.handle()};
  Memory data_ = allocate_device(kBytes);
  Memory sink_ = allocate_device(sizeof(std::uint32_t));
};

}  // namespace

std::unique_ptr<Ceilings> make_ceilings(Stream& stream) { return std::make_unique<CudaCeilings>(stream); }

}  // namespace forerun::cuda
