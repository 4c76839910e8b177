#pragma once

#include <memory>
#include <string>

#include "draft/drafter.h"

namespace forerun {

// A neural drafter's weights. The target must outlive them, and they the drafters that they start.
class DraftModel {
 public:
  virtual ~DraftModel() = default;

  virtual std::string name() const = 0;
  virtual std::string describe() const = 0;  // whole lines, indented
  virtual std::size_t bytes() const = 0;
  virtual DraftProfile profile() const = 0;
  virtual int deepest() const { return kNearKeys; }  // of any tree

  // Its memory comes from `arena`. With `with_lookup`, that drafter's branches compete for the same nodes.
  virtual std::unique_ptr<Drafter> start(Arena arena, const RoundSizes& sizes, bool with_lookup) const = 0;
};

// For a drafter that runs `layers`, and so many bytes of weights, at each level.
DraftProfile stepwise_profile(const Model& target, const ModelConfig& layers, std::size_t bytes);

}  // namespace forerun
