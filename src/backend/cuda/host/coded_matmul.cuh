#pragma once

#include "backend/cpu/kernels.h"
#include "backend/cuda/stream.cuh"
#include "ops/operands.h"

// Multiplies the CPU's kCodes panels on the GPU, with the CPU's bits.
namespace forerun::cuda {

// Where the GPU holds one group's panels.
struct GroupWords {
  const cpu::Pair* words = nullptr;  // of the first plane; null if the group is only in host memory
  std::int64_t plane_pairs = 0;
};

struct DevicePanels {
  const GroupWords* table;  // by group
  int groups;
  std::int64_t group_pairs;  // in one plane
  int lanes;
  int panel_cols;
  bool bounds_pairs;
  // By part, as in cpu::Panels. The layouts' tables are on the device.
  cpu::CodeWords codes[2];
  int pairs[2];
  const float* bias;  // [group][part][column], or null
  bool is_gated;
  Gate gate;
};

// The rows of a grouped matmul that is run in parts.
struct RowSlab {
  RowGroups groups;
  int count;     // of groups
  int all_rows;  // of the whole matmul
  int first;
  int rows;

  // The first row of `group`, counted within the slab.
  __device__ int start(int group) const {
    return lesser(greater(groups.start(group, count, all_rows) - first, 0), rows);
  }
};

// Computes the rows of the groups from first_group to end_group, if the GPU holds them.
struct CodedProduct {
  DevicePanels weights;
  RowSlab slab;
  Matrix in;  // this and `out` start at the slab
  Matrix out;
  bool adds;
  int first_group;
  int end_group;
  GroupWords staged;  // all those groups, if they were streamed in; it has none that the table has
};

void multiply_coded(Stream& stream, const CodedProduct& product);

}  // namespace forerun::cuda
