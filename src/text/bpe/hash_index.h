#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <vector>

namespace forerun::bpe {

// A hash table of indices into an array that the caller owns, keys included. It costs 8 to 16 bytes an entry,
// where std::unordered_map costs about 60 and an allocation.
class HashIndex {
 public:
  static constexpr std::int32_t kAbsent = -1;

  explicit HashIndex(size_t max_entries) : buckets_(std::bit_ceil(2 * max_entries + 1), kAbsent) {}

  // `has_key(index)` says whether that element of the caller's array has the key that was hashed.
  std::int32_t find(std::uint64_t hash, const auto& has_key) const { return buckets_[bucket(hash, has_key)]; }

  // Replaces an entry with the same key.
  void set(std::uint64_t hash, const auto& has_key, std::int32_t index) {
    buckets_[bucket(hash, has_key)] = index;
  }

 private:
  size_t bucket(std::uint64_t hash, const auto& has_key) const {
    constexpr std::uint64_t kSpread = 0x9E3779B97F4A7C15;  // 2^64 over the golden ratio
    const size_t mask = buckets_.size() - 1;
    size_t at = ((hash * kSpread) >> 32) & mask;
    while (buckets_[at] != kAbsent && !has_key(buckets_[at])) at = (at + 1) & mask;
    return at;
  }

  std::vector<std::int32_t> buckets_;
};

}  // namespace forerun::bpe
