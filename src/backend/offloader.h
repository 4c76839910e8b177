#pragma once

#include <memory>
#include <vector>

#include "state/cache_entries.h"

namespace forerun {

struct OffloadLayout {
  std::vector<CacheRegion> regions;  // a slot has their parts in this order, layer by layer
  ByKind<int> slots{};
};

// Copies to the host that may still be running.
class Spill {
 public:
  virtual ~Spill() = default;
  virtual bool is_done() const { return true; }
  virtual void wait() const {}            // on any thread
  virtual void hold_later_ops() const {}  // the host waits only until the copies are queued
};

// Copies prefix-cache entries between a back end's caches and slots in host memory, which it owns. A slot
// takes memory only once it is reserved or used.
class Offloader {
 public:
  virtual ~Offloader() = default;

  // Prepares the first `count` slots in the background.
  virtual void reserve(EntryKind /*kind*/, int /*count*/) {}
  // The memory of a reserved slot. Any thread may ask.
  virtual std::span<std::byte> slot(EntryKind kind, int number) = 0;

  // The copies run after all earlier ops and spills, and beside later ops.
  virtual std::shared_ptr<const Spill> spill(std::span<const EntryMove> moves) = 0;
  // The copies are queued like ops.
  virtual void restore(std::span<const EntryMove> moves) = 0;
};

// For back ends whose memory is the host's.
std::unique_ptr<Offloader> make_host_offloader(const OffloadLayout& layout);

}  // namespace forerun
