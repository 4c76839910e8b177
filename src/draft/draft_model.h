#pragma once

#include <memory>
#include <optional>
#include <string>

#include "draft/drafter.h"
#include "layers/linear.h"

namespace forerun {

// How a neural drafter is loaded.
struct DraftOptions {
  Precision precision = Precision::kBf16;
  std::optional<int> max_window;                                              // for --draft-window
  decltype(ModelOptions::measure_importances) measure_importances = nullptr;  // only for `self`
};

// A neural drafter's weights. They need the target alive, and must outlive every Drafter from start().
class DraftModel {
 public:
  virtual ~DraftModel() = default;

  virtual std::string name() const = 0;
  virtual std::string describe() const = 0;  // for `forerun inspect`: whole lines, indented
  virtual std::size_t bytes() const = 0;
  virtual DraftProfile profile() const = 0;
  virtual int deepest() const { return kNearKeys; }  // the depth of its deepest possible tree
  // The drafter's memory comes from `arena`. `with_lookup` adds prompt lookup's drafts to its trees.
  virtual std::unique_ptr<Drafter> start(Arena arena, const RoundSizes& sizes, bool with_lookup) const = 0;
};

// The profile of an autoregressive drafter, which runs `layers` and reads `bytes` of weights at each level.
DraftProfile autoregressive_profile(const Model& target, const LayerStats& layers, std::size_t bytes);

// Declares the projection of several of the target's hidden states. It is never quantised, since those
// states have large outliers.
std::unique_ptr<Linear> make_fusion(const Builder& b, const std::string& module, int outputs, int states,
                                    int width);

}  // namespace forerun
