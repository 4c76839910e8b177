#pragma once

#include <cstdint>
#include <numbers>

// Small helpers that all kernels share.
namespace forerun::cuda {

constexpr int kWarp = 32;
constexpr unsigned kWholeWarp = 0xffffffffU;
constexpr float kLog2E = std::numbers::log2e_v<float>;

__device__ inline int lane() { return static_cast<int>(threadIdx.x % kWarp); }

// For kernels with one block per row. Rows run in reverse: the matmul before left the last rows in the L2
// cache, and the next one reads the first rows first.
__device__ inline int row_from_end() { return static_cast<int>(gridDim.x - 1 - blockIdx.x); }

// Returns a value that the whole warp has. The shuffle tells the compiler that the warp takes one branch on
// it, which wgmma needs to stay asynchronous.
__device__ inline int uniform(int value) { return __shfl_sync(kWholeWarp, value, 0); }
__device__ inline int uniform_warp() { return uniform(static_cast<int>(threadIdx.x / kWarp)); }

// Returns `value` through a shuffle, so that the compiler keeps it in a register and does not recompute it in
// a loop.
__device__ inline std::uint32_t kept(std::uint32_t value) {
  return __shfl_sync(kWholeWarp, value, static_cast<int>(threadIdx.x % kWarp));
}

// Reduces over groups of `Lanes` neighbouring lanes; every lane of a group gets the same bits.
template <int Lanes = kWarp>
__device__ float warp_sum(float value) {
#pragma unroll
  for (int distance = 1; distance < Lanes; distance *= 2)
    value += __shfl_xor_sync(kWholeWarp, value, distance);
  return value;
}

template <int Lanes = kWarp>
__device__ float warp_max(float value) {
#pragma unroll
  for (int distance = 1; distance < Lanes; distance *= 2)
    value = fmaxf(value, __shfl_xor_sync(kWholeWarp, value, distance));
  return value;
}

// Inclusive prefix sum over the warp.
__device__ inline int warp_sum_through(int value) {
#pragma unroll
  for (int distance = 1; distance < kWarp; distance *= 2) {
    const int before = __shfl_up_sync(kWholeWarp, value, distance);
    if (threadIdx.x % kWarp >= distance) value += before;
  }
  return value;
}

__device__ inline float exp2_fast(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

__device__ inline float sigmoid_fast(float x) {
  float result;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(1 + exp2_fast(x * -kLog2E)));
  return result;
}

// Unlike fminf(), it keeps a NaN.
__device__ inline float at_most(float x, float limit) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(limit));
  return x;
}

// Two bf16 values in a word, the first in the lower half.
__device__ inline std::uint32_t pack_pair(float first, float second) {
  std::uint32_t pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  return pair;
}
__device__ inline float first_of(std::uint32_t pair) { return __uint_as_float(pair << 16); }
__device__ inline float second_of(std::uint32_t pair) { return __uint_as_float(pair & 0xffff0000U); }

// The fp16 value in a word's lower half.
__device__ inline float first_half_of(std::uint32_t pair) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(static_cast<std::uint16_t>(pair)));
  return value;
}

// __byte_perm() without its masking of the selector, whose four nibbles must be below 8.
__device__ inline std::uint32_t permute(std::uint32_t low, std::uint32_t high, std::uint32_t selector) {
  asm("prmt.b32 %0, %0, %1, %2;" : "+r"(low) : "r"(high), "r"(selector));
  return low;
}

__device__ inline uint2 pack_four(float4 value) {
  return {pack_pair(value.x, value.y), pack_pair(value.z, value.w)};
}

__device__ inline std::uint32_t fma_pairs(std::uint32_t a, std::uint32_t b, std::uint32_t c) {
  std::uint32_t pair;
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(a), "r"(b), "r"(c));
  return pair;
}
__device__ inline std::uint32_t multiply_pairs(std::uint32_t a, std::uint32_t b) {
  return fma_pairs(a, b, 0x80008000U);
}
// Copies one half of a pair to both halves. Written with mov, it folds into the instruction that uses it.
__device__ inline std::uint32_t half_twice(std::uint32_t pair, int half) {
  std::uint16_t halves[2];
  asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(pair));
  asm("mov.b32 %0, {%1, %1};" : "=r"(pair) : "h"(halves[half]));
  return pair;
}

// Returns into | (halves & Mask), with the mask applied to both 16-bit halves. One lop3, where C++ may take
// two instructions.
template <std::uint32_t Mask>
__device__ std::uint32_t masked_into(std::uint32_t halves, std::uint32_t into) {
  asm("lop3.b32 %0, %1, %2, %0, 0xea;" : "+r"(into) : "r"(halves), "n"(Mask * 0x10001U));
  return into;
}

// The bf16 pair 128 + (half & Mask) for the halves of a word. The mask must lie within the low 7 bits, or be
// the eighth bit alone.
template <std::uint32_t Mask>
__device__ std::uint32_t above_128(std::uint32_t halves) {
  return masked_into<Mask>(halves, 0x43004300U);
}

// Adds a[16][16] * b[16][8] to d.
__device__ inline void mma(float (&d)[4], const std::uint32_t (&a)[4], std::uint32_t b0, std::uint32_t b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
      "{%0, %1, %2, %3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

__device__ inline std::uint32_t shared_address(const void* pointer) {
  return static_cast<std::uint32_t>(__cvta_generic_to_shared(pointer));
}

__device__ inline uint4 load_shared(std::uint32_t address) {
  uint4 words;
  asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
               : "r"(address)
               : "memory");
  return words;
}

__device__ inline void store_shared(std::uint32_t address, uint4 words) {
  asm volatile("st.shared.v4.u32 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(words.x), "r"(words.y),
               "r"(words.z), "r"(words.w)
               : "memory");
}

__device__ inline std::uint32_t load_shared_word(std::uint32_t address) {
  std::uint32_t word;
  asm volatile("ld.shared.u32 %0, [%1];" : "=r"(word) : "r"(address) : "memory");
  return word;
}

// ldmatrix: loads four 8 by 8 matrices of bf16, from the lines whose addresses the lanes give.
__device__ inline uint4 load_operands(std::uint32_t address) {
  uint4 b;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(b.x), "=r"(b.y), "=r"(b.z), "=r"(b.w)
               : "r"(address));
  return b;
}
__device__ inline uint4 load_transposed(std::uint32_t address) {
  uint4 b;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(b.x), "=r"(b.y), "=r"(b.z), "=r"(b.w)
               : "r"(address));
  return b;
}

// cp.async of 16 bytes to shared memory: the first `size` bytes of `from`, and then zeros.
__device__ inline void copy_some_async(std::uint32_t to, const void* from, int size) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(size) : "memory");
}
__device__ inline void copy_async(std::uint32_t to, const void* from, bool exist) {
  copy_some_async(to, from, exist ? 16 : 0);
}
__device__ inline void copy_word_async(std::uint32_t to, const void* from, bool exists) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(to), "l"(from), "r"(exists ? 4 : 0)
               : "memory");
}
__device__ inline void prefetch_line(const void* from) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(from));
}
__device__ inline void prefetch_to_l1(const void* from) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(from));
}
__device__ inline void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int Pending>
__device__ void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

}  // namespace forerun::cuda
