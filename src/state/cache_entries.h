#pragma once

#include <array>
#include <cstddef>
#include <span>

// An *entry* is what the prefix cache keeps under one prefix, in all layers together.
namespace forerun {

enum EntryKind { kBlockEntry, kWindowEntry, kSnapshotEntry };
inline constexpr std::array kEntryKinds{kBlockEntry, kWindowEntry, kSnapshotEntry};

template <class T>
using ByKind = std::array<T, kEntryKinds.size()>;

// One cache's part of the entries of one kind. Entry n has `bytes` at data + layer * layer_stride + n *
// bytes.
struct CacheRegion {
  EntryKind kind;
  void* data;
  std::size_t bytes;
  int layers = 1;
  std::size_t layer_stride = 0;
};

inline ByKind<std::size_t> entry_bytes_of(std::span<const CacheRegion> regions) {
  ByKind<std::size_t> bytes{};
  for (const CacheRegion& region : regions) bytes[region.kind] += region.bytes * region.layers;
  return bytes;
}

// A copy between an entry on the device and a slot in host memory.
struct EntryMove {
  EntryKind kind;
  int entry;
  int slot;
};

}  // namespace forerun
