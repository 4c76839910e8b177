#pragma once

#include <variant>

#include "ops/speculate/assistant.h"
#include "ops/layer/context_parallel.h"
#include "ops/layer/moe_dispatch.h"
#include "ops/layer/gating.h"
#include "ops/layer/indexer.h"
#include "ops/layer/delta_net.h"
#include "ops/layer/window_mla.h"

namespace forerun {

// For each piece of `out`, in fp32: out = keep * out + gain * in.
struct Blend {
  Matrix in;
  float gain;
  Matrix out;
  float keep;

  template <class Team>
  HOST_DEVICE void operator()(Team& team, int item) const {
    const Piece piece(out, item);
    const float* from = in.row<float>(piece.row);
    float* to = out.row<float>(piece.row);
    for (int col = piece.first + team.rank(); col < piece.end; col += team.size())
      to[col] = keep * to[col] + gain * from[col];
  }
};

// For each piece.
struct Clear {
  Matrix values;

  template <class Team>
  HOST_DEVICE void operator()(Team& team, int item) const {
    const auto [row, first, end] = Piece(values, item);
    for (int col = first + team.rank(); col < end; col += team.size()) values.row<float>(row)[col] = 0;
  }
};

// For each row: zeroes it if it is at position 0.
struct ZeroFirst {
  DeviceSpan<Row> rows;
  Matrix values;

  template <class Team>
  HOST_DEVICE void operator()(Team& team, int row) const {
    for (int col = team.rank(); col < values.cols && rows[row].position == 0; col += team.size())
      values.row<float>(row)[col] = 0;
  }
};

// Light work inside a layer, written once: each item gets a team of its own.
using RowRule =
    std::variant<Blend, ChooseExperts, CopyToPlace, MixExperts, StoreLatent, SplitQuery, JoinGroups,
                 RotateIndexQuery, MoveLatents, StoreWindowLatent, PlaceWindowQuery, TurnBack, AddParts,
                 AddressRows, PackRows, CopyColumns, Clear, ZeroFirst, MixChannels, KeepRawInputs, GateHeads,
                 CopyPieces, GateBySigmoid, CapLogits, GateLayerInput, SpreadClusters>;

}  // namespace forerun
