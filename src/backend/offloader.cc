#include "backend/offloader.h"

#include <algorithm>

#include "base/host_memory.h"

namespace forerun {
namespace {

class HostOffloader final : public Offloader {
 public:
  explicit HostOffloader(const OffloadLayout& layout)
      : regions_(layout.regions), bytes_(entry_bytes_of(layout.regions)) {
    for (const EntryKind kind : kEntryKinds)
      slots_[kind] = allocate_host(bytes_[kind] * layout.slots[kind], Pages::kSmall);
  }

  std::span<std::byte> slot(EntryKind kind, int number) override {
    return {static_cast<std::byte*>(slots_[kind].get()) + number * bytes_[kind], bytes_[kind]};
  }

  std::shared_ptr<const Spill> spill(std::span<const EntryMove> moves) override {
    copy(moves, true);
    return std::make_shared<Spill>();
  }
  void restore(std::span<const EntryMove> moves) override { copy(moves, false); }

 private:
  void copy(std::span<const EntryMove> moves, bool spills) {
    for (const EntryMove& move : moves) {
      std::byte* stored = slot(move.kind, move.slot).data();
      for (const CacheRegion& region : regions_) {
        for (int layer = 0; region.kind == move.kind && layer < region.layers;
             ++layer, stored += region.bytes) {
          std::byte* cached =
              static_cast<std::byte*>(region.data) + layer * region.layer_stride + move.entry * region.bytes;
          std::copy_n(spills ? cached : stored, region.bytes, spills ? stored : cached);
        }
      }
    }
  }

  std::vector<CacheRegion> regions_;
  ByKind<std::size_t> bytes_;
  ByKind<Memory> slots_;
};

}  // namespace

std::unique_ptr<Offloader> make_host_offloader(const OffloadLayout& layout) {
  return std::make_unique<HostOffloader>(layout);
}

}  // namespace forerun
