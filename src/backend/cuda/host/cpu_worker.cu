#include "backend/cuda/host/cpu_worker.cuh"

#include "backend/cpu/coded_arithmetic.h"
#include "backend/cuda/warp.cuh"

namespace forerun::cuda {

// Pinned memory that both sides read and write.
struct Mailbox {
  static constexpr int kValues = 4 << 20;

  // The numbers of jobs so far. Each side writes its own last.
  alignas(128) std::uint32_t posted;
  alignas(128) std::uint32_t done;

  alignas(128) const HostWeight* weight;
  int rows;
  int starts[CpuWorker::kMaxGroups + 1];
  bool is_cached[CpuWorker::kMaxGroups];
  alignas(128) float in[kValues];
  alignas(128) float out[kValues];
};

namespace {

constexpr int kMailThreads = 256;
constexpr int kMailCols = 4 * kMailThreads;  // of a block
constexpr int kMaxMailRows = 64;             // blocks take further rows in turn

struct MailCounters {
  std::uint32_t posted;
  std::uint32_t finished_blocks;
  std::uint32_t done;  // a copy of the mailbox's
};

struct MailArgs {
  const GroupWords* table;  // null if the GPU caches none
  RowSlab slab;
  Matrix from;
  Matrix to;
  Mailbox* mailbox;
  MailCounters* counters;
  const HostWeight* weight;
  bool adds;

  __device__ bool is_cached(int group) const { return table != nullptr && table[group].words != nullptr; }

  // All threads of the block call it together.
  __device__ bool is_for_cpu(int row) const {
    bool is_found = false;
    for (auto group = static_cast<int>(threadIdx.x); group < slab.count; group += kMailThreads)
      is_found |= (slab.start(group) <= row) & (row < slab.start(group + 1)) & !is_cached(group);
    return __syncthreads_or(is_found) != 0;
  }
};

Launch mail_launch(Matrix mail) {
  return {dim3(lesser(mail.rows, kMaxMailRows), ceil_div(mail.stride, kMailCols)), kMailThreads};
}

// In both kernels, a thread moves four columns of a row at a time.
__device__ int mail_col() { return static_cast<int>(blockIdx.y * kMailCols + 4 * threadIdx.x); }

__device__ bool is_first_block() { return blockIdx.x == 0 && blockIdx.y == 0; }

__device__ float4 widened(uint2 pairs) {
  return {first_of(pairs.x), second_of(pairs.x), first_of(pairs.y), second_of(pairs.y)};
}

__global__ void __launch_bounds__(kMailThreads) post_kernel(const __grid_constant__ MailArgs args) {
  wait_for_earlier_kernels();
  let_next_kernel_start();  // not before: what follows a matmul may read the routing without waiting
  Mailbox& mailbox = *args.mailbox;
  const int col = mail_col();
  for (auto row = static_cast<int>(blockIdx.x); row < args.slab.rows; row += static_cast<int>(gridDim.x)) {
    if (!args.is_for_cpu(row) || col >= args.to.stride) continue;
    const uint2 four =
        col < args.from.cols ? *reinterpret_cast<const uint2*>(args.from.row<Bf16>(row) + col) : uint2{};
    if (args.to.type == DType::kBf16) {
      *reinterpret_cast<uint2*>(args.to.row<Bf16>(row) + col) = four;
    } else {
      *reinterpret_cast<float4*>(args.to.row<float>(row) + col) = widened(four);
    }
  }
  if (is_first_block()) {
    for (auto group = static_cast<int>(threadIdx.x); group <= args.slab.count; group += kMailThreads) {
      mailbox.starts[group] = args.slab.start(group);
      if (group < args.slab.count) mailbox.is_cached[group] = args.is_cached(group);
    }
    if (threadIdx.x == 0) {
      mailbox.weight = args.weight;
      mailbox.rows = args.slab.rows;
    }
  }
  __syncthreads();
  if (threadIdx.x != 0) return;
  __threadfence();
  const unsigned last = gridDim.x * gridDim.y - 1;
  if (atomicInc(&args.counters->finished_blocks, last) != last) return;
  __threadfence_system();
  *const_cast<volatile std::uint32_t*>(&mailbox.posted) = ++args.counters->posted;
}

__device__ std::uint32_t acquire_from_host(const std::uint32_t* word) {
  std::uint32_t value = 0;
  asm volatile("ld.acquire.sys.u32 %0, [%1];" : "=r"(value) : "l"(word) : "memory");
  return value;
}

__device__ std::uint32_t acquire_from_device(const std::uint32_t* word) {
  std::uint32_t value = 0;
  asm volatile("ld.acquire.gpu.u32 %0, [%1];" : "=r"(value) : "l"(word) : "memory");
  return value;
}

// All threads of the grid call it. Only the first block polls host memory: such reads take turns, so more
// pollers would delay the result.
__device__ void await_job(const MailArgs& args) {
  if (threadIdx.x == 0) {
    const std::uint32_t posted = args.counters->posted;
    std::uint32_t* copy = &args.counters->done;
    if (is_first_block()) {
      while (acquire_from_host(&args.mailbox->done) != posted) {
      }
      asm volatile("st.release.gpu.u32 [%0], %1;" ::"l"(copy), "r"(posted) : "memory");
    } else {
      while (acquire_from_device(copy) != posted) {
      }
    }
  }
  __syncthreads();
}

__global__ void __launch_bounds__(kMailThreads) collect_kernel(const __grid_constant__ MailArgs args) {
  let_next_kernel_start();
  wait_for_earlier_kernels();
  const int col = mail_col();
  await_job(args);  // even one without rows, since the next job overwrites the mailbox
  for (auto row = static_cast<int>(blockIdx.x); row < args.slab.rows; row += static_cast<int>(gridDim.x)) {
    if (!args.is_for_cpu(row) || col >= args.to.cols) continue;
    const float4 four = args.from.type == DType::kBf16
                            ? widened(__ldcv(reinterpret_cast<const uint2*>(args.from.row<Bf16>(row) + col)))
                            : __ldcv(reinterpret_cast<const float4*>(args.from.row<float>(row) + col));
    const float values[] = {four.x, four.y, four.z, four.w};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (col + i >= args.to.cols) break;
      if (args.to.type == DType::kBf16) {
        args.to.row<Bf16>(row)[col + i] = cpu::to_normal_bf16(values[i]);
      } else {
        float& out = args.to.row<float>(row)[col + i];
        out = args.adds ? out + values[i] : values[i];
      }
    }
  }
}

}  // namespace

CpuWorker::CpuWorker(Stream& stream, const cpu::Kernels& kernels, ThreadPool& pool)
    : stream_(stream),
      activations_(kernels.bf16_activations ? DType::kBf16 : DType::kF32),
      runner_(kernels, pool),
      mailbox_(allocate_pinned(sizeof(Mailbox))),
      counters_(copy_to_device(std::vector<MailCounters>(1))) {
  check(cudaStreamSynchronize(nullptr), "to clear memory");
  mailbox().posted = mailbox().done = 0;
  thread_ = std::thread([this] { serve(); });
}

CpuWorker::~CpuWorker() {
  stream_.finish();
  is_stopped_ = true;
  expect(1);
  thread_.join();
}

int CpuWorker::max_rows(const Weight& weight) {
  return Mailbox::kValues / round_up(greater(weight.inputs, weight.cols), kStrideUnit);
}

void CpuWorker::post(const HostWeight& weight, const CodedProduct& p) {
  const Matrix mail = matrix_in(mailbox().in, activations_, p.slab.rows, p.in.cols);
  stream_.launch<post_kernel>(mail_launch(mail),
                              MailArgs{p.weights.table, p.slab, p.in, mail, &mailbox(),
                                       static_cast<MailCounters*>(counters_.get()), &weight});
}

void CpuWorker::collect(const CodedProduct& p) {
  const DType type = p.out.type == DType::kF32 ? DType::kF32 : activations_;
  const Matrix mail = matrix_in(mailbox().out, type, p.slab.rows, p.out.cols);
  stream_.launch<collect_kernel>(mail_launch(mail),
                                 MailArgs{p.weights.table, p.slab, mail, p.out, &mailbox(),
                                          static_cast<MailCounters*>(counters_.get()), nullptr, p.adds});
}

void CpuWorker::expect(int jobs) {
  expected_ += jobs;
  expected_.notify_one();
}

void CpuWorker::serve() {
  for (std::uint32_t done = 0;;) {
    expected_.wait(done);
    for (int attempt = 0; __atomic_load_n(&mailbox().posted, __ATOMIC_ACQUIRE) == done; ++attempt) {
      if (is_stopped_) return;
      relax(attempt);
    }
    run_job();
    __atomic_store_n(&mailbox().done, ++done, __ATOMIC_RELEASE);
  }
}

void CpuWorker::run_job() {
  Mailbox& mail = mailbox();
  const HostWeight& weight = *mail.weight;
  HostWeights::CacheCounts added;
  for (int group = 0; group < weight.groups && weight.groups > 1; ++group) {
    if (mail.starts[group] == mail.starts[group + 1]) continue;
    weight.cache.count_use(group);
    added.uses += 1;
    added.hits += mail.is_cached[group] ? 1 : 0;
  }
  uses_ += added.uses;
  hits_ += added.hits;
  runner_.multiply({matrix_in(mail.in, activations_, mail.rows, weight.inputs),
                    weight.panels(),
                    matrix_in(mail.out, weight.gated ? activations_ : DType::kF32, mail.rows, weight.cols),
                    Write::kStore,
                    {{mail.starts, weight.groups + 1}}},
                   std::span(mail.is_cached, weight.groups));
}

}  // namespace forerun::cuda
