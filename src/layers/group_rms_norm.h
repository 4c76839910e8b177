#pragma once

#include "layers/rms_norm.h"

namespace forerun {

struct GroupNormConfig {
  NormConfig norm;  // its `size` covers all groups
  int groups = 1;
  Slice own = norm.size;  // this rank's elements: whole groups, or a part of one
  RowOrder stored;        // if set, the stored weight of each element
  int stored_size = norm.size;
};

// An RMSNorm over each of several equal groups of columns. If tensor parallelism splits a group, the ranks
// all-reduce their sums of squares.
class GroupRmsNorm {
 public:
  GroupRmsNorm(const Builder& b, const GroupNormConfig& config);
  GroupRmsNorm(const GroupRmsNorm&) = delete;
  GroupRmsNorm& operator=(const GroupRmsNorm&) = delete;

  // Norms this rank's elements, which are the columns of `in` from `start` on, into the same columns of
  // `out`.
  void operator()(const Forward& f, Matrix in, Matrix out, int start = 0) const;

 private:
  struct Sums {
    AllReduceScratch all_reduce;
    Matrix mean_squares;
  };

  ColumnGroups groups_;
  float epsilon_;
  float gain_ = 1;  // turns the sum of the ranks' squares into a mean
  const float* scale_ = nullptr;
  std::optional<Scratch<Sums>> sums_;
};

}  // namespace forerun
