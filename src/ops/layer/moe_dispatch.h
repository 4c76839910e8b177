#pragma once

#include "ops/layer/moe.h"

// The ops of MoE dispatch and combine under expert parallelism. A *packet* is a row of activations, followed
// after its padding by the row's expert choices. A *slab* is the packets for one rank, or that rank's results
// for them.
namespace forerun {

// Sums `count` parts, which lie `part_rows` apart, in order: the reduction of an all-reduce or a MoE combine.
// A missing part gives the same bits as a zero one. One item is a Piece of `out`.
struct SumPartsOp {
  Matrix parts;
  int count;
  int part_rows;
  // Optional: a row's index in each part, or -1 if it is missing there. With a width of 1, one index serves
  // all parts.
  DeviceTable<int> row_indices;
  Matrix out;
  bool adds;

  int items() const { return Piece::count(out); }

  HOST_DEVICE void operator()(auto& team, int item) const {
    const auto [row, first, end] = Piece(out, item);
    for (int col = first + team.rank(); col < end; col += team.size()) {
      float total = 0;
      for (int part = 0; part < count; ++part) {
        const int index =
            row_indices.width == 0 ? row : row_indices[row][lesser(part, row_indices.width - 1)];
        if (index >= 0) total += parts.row<float>(part * part_rows + index)[col];
      }
      float& target = out.row<float>(row)[col];
      target = adds ? target + total : total;
    }
  }
};

// A strided table of each row's expert choices.
struct ChoiceRows {
  ExpertChoice* first;
  std::int64_t row_bytes;

  static ChoiceRows in(Matrix packets) {
    return {static_cast<ExpertChoice*>(packets.columns(round_up(packets.cols, kStrideUnit), 0).data),
            static_cast<std::int64_t>(packets.row_bytes())};
  }
  HOST_DEVICE ExpertChoice* operator[](int row) const {
    return reinterpret_cast<ExpertChoice*>(reinterpret_cast<char*>(first) + row * row_bytes);
  }
};

// Numbers the rows that chose one of a slab's experts; the others get -1. One item is a slab.
struct DispatchLayoutOp {
  DeviceTable<ExpertChoice> choices;
  int rows;
  int slab_experts;
  DeviceTable<int> row_indices;  // by row and slab
  DeviceSpan<int> counts;

  int items() const { return row_indices.width; }

  HOST_DEVICE void operator()(auto& team, int slab) const {
    const auto goes = [&](int row) {
      bool any = false;
      for (int i = 0; i < choices.width; ++i)
        any |= choices[row][i].expert >= 0 && choices[row][i].expert / slab_experts == slab;
      return any;
    };
    const ThreadRange range(team, rows);
    std::uint64_t own = 0;
    for (int row = range.first; row < range.end; ++row) own += goes(row) ? 1 : 0;
    std::uint64_t total = 0;
    auto index = static_cast<int>(team.sum_before(own, total));
    for (int row = range.first; row < range.end; ++row) row_indices[row][slab] = goes(row) ? index++ : -1;
    if (team.rank() == 0) counts[slab] = static_cast<int>(total);
  }
};

// Packs rows and their choices into slabs. One item is a slab and an index i: it packs input row i, and marks
// packet i as empty if no row fills it.
struct DispatchPackOp {
  Matrix in;
  DispatchLayoutOp layout;
  int slab_rows;
  Matrix packets;
  ChoiceRows packed_choices;

  int items() const { return layout.row_indices.width * slab_rows; }

  HOST_DEVICE void operator()(auto& team, int item) const {
    const int slab = item / slab_rows;
    const int row = item % slab_rows;
    for (int i = team.rank(); i < layout.choices.width && row >= layout.counts[slab]; i += team.size())
      packed_choices[item][i].expert = -1;
    if (row >= in.rows || layout.row_indices[row][slab] < 0) return;
    const int packet = slab * slab_rows + layout.row_indices[row][slab];
    copy_row(team, in, row, packets, packet);
    for (int i = team.rank(); i < layout.choices.width; i += team.size())
      packed_choices[packet][i] = layout.choices[row][i];
  }
};

// Renumbers this rank's experts from 0, and sets the others to -1. One item is one of a row's top-k choices.
struct KeepLocalExpertsOp {
  ChoiceRows all;
  int rows;
  int first_expert;
  int experts;
  DeviceTable<ExpertChoice> own;

  int items() const { return rows * own.width; }

  HOST_DEVICE void operator()(int i) const {
    ExpertChoice choice = all[i / own.width][i % own.width];
    choice.expert -= first_expert;
    if (choice.expert < 0 || choice.expert >= experts) choice.expert = -1;
    own.data[i] = choice;
  }
};

}  // namespace forerun
