#pragma once

#include <variant>

#include "step/experts.h"
#include "step/window_latent.h"

namespace forerun {

// For each row, in fp32: out = keep * out + gain * in.
struct Blend {
  Matrix in;
  float gain;
  Matrix out;
  float keep;

  template <class Team>
  HOST_DEVICE void operator()(Team& team, int row) const {
    const float* from = in.row<float>(row);
    float* to = out.row<float>(row);
    for (int col = team.rank(); col < out.cols; col += team.size())
      to[col] = keep * to[col] + gain * from[col];
  }
};

// Light work inside a layer, written once: each item gets a team of its own.
using RowRule = std::variant<Blend, ChooseExperts, MixExperts, StoreLatent, SplitQuery, JoinGroups,
                             SelectKeys, MoveLatents, StoreWindowLatent, PlaceWindowQuery, TurnBack>;

}  // namespace forerun
