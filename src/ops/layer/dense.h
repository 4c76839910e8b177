#pragma once

#include "ops/operands.h"
#include "state/batch.h"

// The kernel ops of a dense layer: embedding, RMSNorm and matmul.
namespace forerun {

// out[i] = the row of `table` for rows[i].token, in fp32.
struct EmbedOp {
  const Weight& table;
  DeviceSpan<Row> rows;
  Matrix out;
};

// Reads fp32, and writes fp32, perhaps in place, or the back end's activation type.
struct RmsNormOp {
  Matrix in;
  Norm norm;
  Matrix out;
  RowMap rows = {};
};

// Copies fp32 rows, and converts them if `out` has the back end's activation type.
struct CopyRowsOp {
  Matrix in;
  Matrix out;
  RowMap rows = {};
};

// out = in W^T, with the weight's bias, LoRA and gate. A weight with several groups, such as MoE experts, is
// a grouped GEMM: it reads only the groups that have rows.
struct MatmulOp {
  Matrix in;
  const Weight& weight;
  Matrix out;
  Write write = Write::kStore;
  RowGroups groups = {};
};

// A norm, and a matmul of its output that does not write the norm's input. It is one op so that a back end
// may fuse the two, with the same bits.
struct NormedMatmulOp {
  RmsNormOp norm;
  MatmulOp matmul;
};

}  // namespace forerun
