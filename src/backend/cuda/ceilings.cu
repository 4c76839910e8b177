// Kernels that only read and only multiply.
#include "backend/cuda/hopper.cuh"
#include "backend/cuda/kernels.cuh"
#include "backend/cuda/warp.cuh"
#include "base/random.h"
#include "base/stopwatch.h"

namespace forerun::cuda {
namespace {

constexpr int kThreads = 256;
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
  return (std::size_t{blockIdx.x} * kLoads + load) * kThreads + threadIdx.x;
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

__global__ void __launch_bounds__(kThreads) multiply_kernel(Words words) {
  __shared__ __align__(1024) uint4 tile[kOperandBytes / 16];
  wait_for_earlier_kernels();
  for (int i = static_cast<int>(threadIdx.x); i < kOperandBytes / 16; i += kThreads)
    tile[i] = random_pairs(i);
  fence_async_proxy();
  __syncthreads();
  const std::uint64_t operand = describe_operand(shared_address(tile));
  float sums[64] = {};
  for (int step = 0; step < kProductSteps; step += 16) {
    pin(sums);
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < 16; ++i) wgmma(OfBf16{}, sums, operand + i % 4 * 2, operand + i % 4 * 2, 1);
    wgmma_commit();
    wgmma_wait<0>();
    pin(sums);
  }
  if (sums[0] == 1) *words.sink = 1;
}

class CudaCeilings final : public Ceilings {
 public:
  explicit CudaCeilings(Stream& stream) : stream_(stream) { time<fill_kernel>(kReadBlocks, 1); }

  double read_bandwidth() override { return kBytes / time<read_kernel>(kReadBlocks, 8); }

  double peak_flops() override {
    const int blocks = 2 * stream_.multiprocessors();
    constexpr int kWarpgroups = kThreads / 128;
    return 2.0 * 64 * 128 * 16 * kProductSteps * kWarpgroups * blocks / time<multiply_kernel>(blocks, 2);
  }

 private:
  static constexpr std::size_t kBytes = std::size_t{4} << 30;
  static constexpr int kReadBlocks = kBytes / (kThreads * kLoads * sizeof(uint4));

  template <auto Kernel>
  double time(int blocks, int repeats) {
    check(cudaStreamSynchronize(stream_.handle()), "before a measurement");
    const Stopwatch watch;
    const Words words{static_cast<uint4*>(data_.get()), static_cast<std::uint32_t*>(sink_.get())};
    for (int i = 0; i < repeats; ++i) stream_.launch<Kernel>({dim3(blocks), kThreads}, words);
    check(cudaStreamSynchronize(stream_.handle()), "in a measurement");
    return watch.seconds() / repeats;
  }

  Stream& stream_;
  Memory data_ = allocate_device(kBytes);
  Memory sink_ = allocate_device(sizeof(std::uint32_t));
};

}  // namespace

std::unique_ptr<Ceilings> make_ceilings(Stream& stream) { return std::make_unique<CudaCeilings>(stream); }

}  // namespace forerun::cuda
