#include "server/memory_watch.h"

#include <malloc.h>
#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <new>

#include "base/host_memory.h"

namespace forerun::server {
namespace {

constexpr std::size_t kReserveBlockBytes = 8 << 20;

// The reserve is never written, so it counts against an address-space limit but uses no pages.
std::array<std::atomic<void*>, 8> reserve_blocks;
std::atomic<bool> has_used_reserve;

bool free_reserve_block() {
  for (std::atomic<void*>& block : reserve_blocks) {
    if (void* data = block.exchange(nullptr)) return munmap(data, kReserveBlockBytes) == 0;
  }
  return false;
}

void fill_reserve() {
  for (std::atomic<void*>& block : reserve_blocks) {
    if (block != nullptr || free_host_memory() < 3 * kReserveBlockBytes) continue;
    void* data =
        mmap(nullptr, kReserveBlockBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (data != MAP_FAILED) block = data;
  }
}

}  // namespace

std::size_t bytes_of(const Update& update) {
  std::size_t bytes = sizeof update + 2 * update.text.size();
  if (update.completion) bytes += sizeof(float) * update.completion->pooled.size();
  for (const std::vector<ScoredToken>* tokens : {&update.tokens, &update.prompt_tokens}) {
    for (const ScoredToken& token : *tokens)
      bytes += sizeof token + token.alternatives.capacity() * sizeof(Logprob);
  }
  return bytes;
}

MemoryWatch::MemoryWatch() {
  // By default glibc keeps freed blocks of up to 32 MiB, and a large request's copies rarely fit them again.
  constexpr int kLargeBlock = 4 << 20;
  mallopt(M_MMAP_THRESHOLD, kLargeBlock);
  mallopt(M_TRIM_THRESHOLD, 2 * kLargeBlock);
  fill_reserve();
  std::set_new_handler([] {
    if (!free_reserve_block()) throw std::bad_alloc();
    has_used_reserve = true;
  });
}

MemoryWatch::~MemoryWatch() {
  std::set_new_handler(nullptr);
  while (free_reserve_block()) continue;
}

bool MemoryWatch::is_short(std::size_t new_bytes) {
  constexpr std::size_t kCheckEvery = 2 << 20;
  unchecked_bytes_ += new_bytes;
  const bool has_failed = has_used_reserve.exchange(false);
  if (!has_failed && unchecked_bytes_ < kCheckEvery) return false;
  unchecked_bytes_ = 0;
  fill_reserve();
  // A full reserve shows that the request whose allocation failed has gone, and its memory with it.
  const bool is_reserve_full =
      std::ranges::none_of(reserve_blocks, [](void* block) { return block == nullptr; });
  return (has_failed && !is_reserve_full) || free_host_memory() < 2 * kReserveBlockBytes;
}

}  // namespace forerun::server
