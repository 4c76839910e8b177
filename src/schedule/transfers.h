#pragma once

#include <array>
#include <cstdint>
#include <cstring>
#include <functional>
#include <vector>

#include "state/cache_entries.h"

// The prefix cache has up to three tiers: the device, slots in host memory, and files. The scheduler decides
// every move between them, and a KvMover carries them out.
namespace forerun {

// The SHA-256 that stands for a request's scope and its tokens up to the end of an entry.
using Prefix = std::array<std::uint8_t, 32>;

struct PrefixHash {
  std::size_t operator()(const Prefix& prefix) const {
    std::size_t hash = 0;
    std::memcpy(&hash, prefix.data(), sizeof hash);
    return hash;
  }
};

struct TierLimits {
  ByKind<int> slots{};             // in host memory; all 0 without lower tiers
  bool is_staging = false;         // the slots only carry entries to and from the disk
  ByKind<double> restore_costs{};  // the time to copy an entry to the device, in tokens of prefill
};

// Whether the disk has a file for an entry. Empty without a disk.
using DiskProbe = std::function<bool(EntryKind kind, const Prefix& prefix)>;

// Work for the disk. It holds its slot until the scheduler gets it back.
struct DiskJob {
  enum Action {
    kLoad,
    kWrite,
    kTouch,  // marks the file as just used; it needs no slot
  };

  Action action;
  EntryKind kind;
  Prefix prefix;
  int slot = -1;
  bool has_succeeded = false;
};

// The moves that start before one round, in this order.
struct Transfers {
  // Spills run beside the rounds. Each batch has a ticket: `evicted` has ticket - 1, and `cooled` has ticket.
  std::vector<EntryMove> evicted;  // entries that this round overwrites
  std::vector<EntryMove> cooled;   // entries that are copied ahead of need
  std::int64_t ticket = 0;
  std::int64_t awaited = 0;  // the round waits for the spills up to this ticket
  std::vector<EntryMove> restored;
  std::vector<DiskJob> disk;  // these start once the spills are done
  ByKind<int> reserved{};     // the host slots that will soon be in use

  bool empty() const {
    return evicted.empty() && cooled.empty() && restored.empty() && disk.empty() && awaited == 0;
  }
};

}  // namespace forerun
