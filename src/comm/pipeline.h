#pragma once

#include <algorithm>
#include <memory>

#include "comm/ranks.h"

namespace forerun {

// This rank's place among the pipeline stages, which each run a range of the layers. The stages form a ring:
// the last one also has the embedding, so it starts a pass as well as ending it, and it alone has the head
// and a trained drafter. It takes the first ranks of the launch, so that rank 0 has the logits.
class Pipeline {
 public:
  // `sharers` is the number of ranks, this one included, that share the back end's memory.
  Pipeline(Backend& backend, std::unique_ptr<Peers> world, const RankLayout& layout, int sharers)
      : world_(std::move(world)),
        sharers_(sharers),
        ring_(backend, world_->split(world_->rank() % layout.ranks()),
              std::ranges::max(world_->gather(sharers)) == 1) {}

  int stages() const { return ring_.size(); }
  int stage() const { return (ring_.rank() + stages() - 1) % stages(); }  // in the order of the layers
  bool is_last() const { return ring_.rank() == 0; }
  int sharers() const { return sharers_; }
  Peers& world() const { return *world_; }
  // The ranks that have this rank's place in their stages. Its rank 0 is in the last stage.
  const ProcessGroup& ring() const { return ring_; }

 private:
  std::unique_ptr<Peers> world_;
  int sharers_;
  ProcessGroup ring_;
};

}  // namespace forerun
