#pragma once

#include <cuda.h>

#include <concepts>
#include <cstdint>

// Wrappers of Hopper's asynchronous instructions: mbarriers, TMA copies and wgmma. Shared memory is named by
// its 32-bit addresses.
namespace forerun::cuda {

struct Barrier {
  std::uint32_t address;

  __device__ void init(int arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals) : "memory");
  }
  __device__ void arrive() const {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory");
  }
  __device__ void arrive(int count) const {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(count) : "memory");
  }
  // Arrives once this thread's copy_async() calls so far have ended.
  __device__ void arrive_after_copies() const {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address) : "memory");
  }
  __device__ void arrive_in_block(int rank) const {
    asm volatile(
        "{ .reg .u32 a; mapa.shared::cluster.u32 a, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [a]; }" ::
            "r"(address),
        "r"(rank)
        : "memory");
  }
  __device__ void arrive_expecting(int bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes)
                 : "memory");
  }
  __device__ bool has_completed(int parity) const {
    std::uint32_t done = 0;
    asm volatile(
        "{ .reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
        : "=r"(done)
        : "r"(address), "r"(parity)
        : "memory");
    return done != 0;
  }
  __device__ void wait(int parity) const {
    for (std::uint32_t done = 0; done == 0;) {
      asm volatile(
          "{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
          : "=r"(done)
          : "r"(address), "r"(parity)
          : "memory");
    }
  }
};

// Orders this thread's writes to shared memory before later TMA and wgmma accesses.
__device__ inline void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// `once` marks data that nobody will want again soon, so that it leaves the L2 cache first.
__device__ inline std::uint64_t cache_policy(bool once) {
  std::uint64_t policy;
  if (once) {
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  } else {
    asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(policy));
  }
  return policy;
}

// A 1-D TMA copy to shared memory.
__device__ inline void copy_flat(std::uint32_t to, const void* from, int bytes, Barrier done,
                                 std::uint64_t policy) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, "
      "[%3], %4;" ::"r"(to),
      "l"(from), "r"(bytes), "r"(done.address), "l"(policy)
      : "memory");
}

// Prefetches to the L2 cache, which is safe even while an earlier kernel still writes the data.
__device__ inline void prefetch_flat(const void* from, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes) : "memory");
}

__device__ inline void prefetch_map(const CUtensorMap* map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(map));
}

// TMA copies in two and three dimensions. What lies outside the matrix arrives as zeros.
__device__ inline void copy_box(std::uint32_t to, const CUtensorMap* map, int col, int row, Barrier done) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], "
      "[%4];" ::"r"(to),
      "l"(map), "r"(col), "r"(row), "r"(done.address)
      : "memory");
}

__device__ inline void copy_box(std::uint32_t to, const CUtensorMap* map, int col, int head, int row,
                                Barrier done) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4}], "
      "[%5];" ::"r"(to),
      "l"(map), "r"(col), "r"(head), "r"(row), "r"(done.address)
      : "memory");
}

// A TMA multicast to the same address in both blocks of a cluster. Each block's barrier counts the bytes.
__device__ inline void copy_box_to_pair(std::uint32_t to, const CUtensorMap* map, int col, int row,
                                        Barrier done) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%0], "
      "[%1, {%2, %3}], [%4], %5;" ::"r"(to),
      "l"(map), "r"(col), "r"(row), "r"(done.address), "h"(std::uint16_t{3})
      : "memory");
}

// Makes this thread's new barriers known to the cluster by the next cluster_sync().
__device__ inline void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

// A relaxed cluster barrier. It makes no other writes visible, since that would take a GPU-wide fence.
__device__ inline void cluster_arrive() {
  asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
}
__device__ inline void cluster_wait() { asm volatile("barrier.cluster.wait.aligned;" ::: "memory"); }
__device__ inline void cluster_sync() { cluster_arrive(), cluster_wait(); }

// Stores to the shared memory of block `rank` of the cluster, whose barrier counts the bytes.
__device__ inline void send_to_block(int rank, std::uint32_t to, float4 value, Barrier done) {
  asm volatile(
      "{ .reg .u32 a, b; mapa.shared::cluster.u32 a, %1, %0; mapa.shared::cluster.u32 b, %2, %0;"
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [a], {%3, %4, %5, %6}, [b]; }" ::"r"(
          rank),
      "r"(to), "r"(done.address), "f"(value.x), "f"(value.y), "f"(value.z), "f"(value.w)
      : "memory");
}

__device__ inline void send_to_block(int rank, std::uint32_t to, std::uint64_t value, Barrier done) {
  asm volatile(
      "{ .reg .u32 a, b; mapa.shared::cluster.u32 a, %1, %0; mapa.shared::cluster.u32 b, %2, %0;"
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.u64 [a], %3, [b]; }" ::"r"(rank),
      "r"(to), "r"(done.address), "l"(value)
      : "memory");
}

__device__ inline void send_to_block(int rank, std::uint32_t to, float value, Barrier done) {
  asm volatile(
      "{ .reg .u32 a, b; mapa.shared::cluster.u32 a, %1, %0; mapa.shared::cluster.u32 b, %2, %0;"
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.f32 [a], %3, [b]; }" ::"r"(rank),
      "r"(to), "r"(done.address), "f"(value)
      : "memory");
}

__device__ inline float2 load_shared_pair(std::uint32_t address) {
  float2 pair;
  asm volatile("ld.shared.v2.f32 {%0, %1}, [%2];" : "=f"(pair.x), "=f"(pair.y) : "r"(address) : "memory");
  return pair;
}

// A wgmma descriptor for lines of 128 bytes with the 128-byte swizzle: groups of 8 lines lie 1,024 bytes
// apart. The lines of a transposed operand continue `rest` bytes later.
__device__ inline std::uint64_t describe_operand(std::uint32_t address, int rest = 16) {
  return (address & 0x3ffffU) >> 4 | static_cast<std::uint64_t>(rest >> 4) << 16 |
         std::uint64_t{1024 >> 4} << 32 | std::uint64_t{1} << 62;
}

__device__ inline void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int Pending>
__device__ void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

// Keeps the compiler from moving uses of the sums across a wgmma fence or wait. The loops are indexed, since
// nvcc unrolls a range-based one too late to keep the sums in registers.
// NOLINTBEGIN(modernize-loop-convert)
template <int Size>
__device__ void pin(float (&sums)[Size]) {
#pragma unroll
  for (int i = 0; i < Size; ++i) asm volatile("" : "+f"(sums[i])::"memory");
}

template <std::integral Word, int Size>
__device__ void pin(Word (&sums)[Size]) {
#pragma unroll
  for (int i = 0; i < Size; ++i) asm volatile("" : "+r"(sums[i])::"memory");
}

// NOLINTEND(modernize-loop-convert)

// Tags for the type of both wgmma operands.
struct OfBf16 {};
struct OfInt8 {};
struct OfFp8 {};

// clang-format off
#define FORERUN_SUMS_4(c, i) c(d[i]), c(d[(i) + 1]), c(d[(i) + 2]), c(d[(i) + 3])
#define FORERUN_SUMS_8(c, i) FORERUN_SUMS_4(c, i), FORERUN_SUMS_4(c, (i) + 4)
#define FORERUN_SUMS_16(c, i) FORERUN_SUMS_8(c, i), FORERUN_SUMS_8(c, (i) + 8)
#define FORERUN_SUMS_32(c, i) FORERUN_SUMS_16(c, i), FORERUN_SUMS_16(c, (i) + 16)
#define FORERUN_SUMS_40(c, i) FORERUN_SUMS_32(c, i), FORERUN_SUMS_8(c, (i) + 32)
#define FORERUN_SUMS_64(c, i) FORERUN_SUMS_32(c, i), FORERUN_SUMS_32(c, (i) + 32)
#define FORERUN_SUMS_96(c, i) FORERUN_SUMS_64(c, i), FORERUN_SUMS_32(c, (i) + 64)
#define FORERUN_SUMS_128(c, i) FORERUN_SUMS_64(c, i), FORERUN_SUMS_64(c, (i) + 64)
#define FORERUN_TEN(tens) "%" #tens "0, %" #tens "1, %" #tens "2, %" #tens "3, %" #tens "4, %" #tens "5, %" #tens "6, %" #tens "7, %" #tens "8, %" #tens "9, "
#define FORERUN_THIRTY FORERUN_TEN() FORERUN_TEN(1) FORERUN_TEN(2)
#define FORERUN_SIXTY FORERUN_THIRTY FORERUN_TEN(3) FORERUN_TEN(4) FORERUN_TEN(5)
#define FORERUN_NAMES_4 "%0, %1, %2, %3"
#define FORERUN_NAMES_8 FORERUN_NAMES_4 ", %4, %5, %6, %7"
#define FORERUN_NAMES_16 FORERUN_TEN() "%10, %11, %12, %13, %14, %15"
#define FORERUN_NAMES_32 FORERUN_THIRTY "%30, %31"
#define FORERUN_NAMES_40 FORERUN_THIRTY "%30, %31, %32, %33, %34, %35, %36, %37, %38, %39"
#define FORERUN_NAMES_64 FORERUN_SIXTY "%60, %61, %62, %63"
#define FORERUN_NAMES_96 FORERUN_SIXTY FORERUN_TEN(6) FORERUN_TEN(7) FORERUN_TEN(8) "%90, %91, %92, %93, %94, %95"
#define FORERUN_NAMES_128 FORERUN_SIXTY FORERUN_TEN(6) FORERUN_TEN(7) FORERUN_TEN(8) FORERUN_TEN(9) FORERUN_TEN(10) FORERUN_TEN(11) \
                          "%120, %121, %122, %123, %124, %125, %126, %127"
// d[64][n] = a[64][32 bytes] * b[n][32 bytes], plus d if `keep`. `sums`, i1, i2 and so on are the asm operand
// numbers of the inputs.
#define FORERUN_WGMMA_OF(Of, Sum, constraint, types, flags, n, sums, i1, i2)                           \
  __device__ inline void wgmma(Of, Sum (&d)[sums], std::uint64_t a, std::uint64_t b, int keep) {       \
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %" #sums ", 0;"                                       \
                 "wgmma.mma_async.sync.aligned.m64n" #n types " {" FORERUN_NAMES_##sums "}, %" #i2 ", %" #i1 ", p" flags "; }" \
                 : FORERUN_SUMS_##sums(constraint, 0) : "r"(keep), "l"(b), "l"(a));                    \
  }
#define FORERUN_WGMMA(n, sums, i1, i2, i3, i4, i5, i6)                                       \
  FORERUN_WGMMA_OF(OfBf16, float, "+f", "k16.f32.bf16.bf16", ", 1, 1, 0, 0", n, sums, i1, i2) \
  FORERUN_WGMMA_OF(OfInt8, int, "+r", "k32.s32.s8.s8", "", n, sums, i1, i2)                  \
  FORERUN_WGMMA_OF(OfFp8, float, "+f", "k32.f32.e4m3.e4m3", ", 1, 1", n, sums, i1, i2)       \
  template <int Transposed>                                                                  \
  __device__ void wgmma_from_registers(float (&d)[sums], const std::uint32_t (&a)[4], std::uint64_t b, int keep) { \
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %" #sums ", 0;"                             \
                 "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32.bf16.bf16 {" FORERUN_NAMES_##sums "}, " \
                 "{%" #i2 ", %" #i3 ", %" #i4 ", %" #i5 "}, %" #i1 ", p, 1, 1, %" #i6 "; }"  \
                 : FORERUN_SUMS_##sums("+f", 0)                                              \
                 : "r"(keep), "l"(b), "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "n"(Transposed)); \
  }
FORERUN_WGMMA(8, 4, 5, 6, 7, 8, 9, 10)
FORERUN_WGMMA(16, 8, 9, 10, 11, 12, 13, 14)
FORERUN_WGMMA(32, 16, 17, 18, 19, 20, 21, 22)
FORERUN_WGMMA(64, 32, 33, 34, 35, 36, 37, 38)
FORERUN_WGMMA(80, 40, 41, 42, 43, 44, 45, 46)
FORERUN_WGMMA(128, 64, 65, 66, 67, 68, 69, 70)
FORERUN_WGMMA(192, 96, 97, 98, 99, 100, 101, 102)
FORERUN_WGMMA(256, 128, 129, 130, 131, 132, 133, 134)
// clang-format on

}  // namespace forerun::cuda
