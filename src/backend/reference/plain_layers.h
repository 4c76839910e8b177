#pragma once

#include <vector>

#include "ops/layer/mla.h"
#include "ops/operands.h"
#include "state/delta_step.h"

// Reference versions of the layers' kernel ops, as their formulas state them. All matrices are fp32.
namespace forerun::reference {

struct PlainWeight : Weight {
  explicit PlainWeight(const WeightSource& source);

  std::vector<std::vector<double>> values;  // by output, after quantisation
  std::vector<float> bias;
  std::vector<LoraTerm> lora;
};

void embed(const PlainWeight& table, DeviceSpan<Row> rows, Matrix out);
void rms_norm(Matrix in, Norm norm, Matrix out, RowMap rows);
void matmul(Matrix in, const PlainWeight& weight, RowGroups groups, Matrix out, Write write);
void rope_and_store_kv(Matrix projected, const Rotary& rotary, KvLayer cache, const Batch& batch,
                       Matrix queries);
void attend(Matrix queries, KvLayer cache, const Batch& batch, Matrix out);
void mla_attention(const MlaAttentionOp& op);
void delta_step(const DeltaStep& token, float* strip);
void copy_cell(KvCache cache, int from, int to);

}  // namespace forerun::reference
