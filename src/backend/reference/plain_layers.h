#pragma once

#include <vector>

#include "ops/layer/attention.h"
#include "ops/layer/dense.h"
#include "ops/layer/mla.h"
#include "state/delta_chunk.h"

// Reference versions of the layers' kernel ops, as their formulas state them. All matrices are fp32.
namespace forerun::reference {

struct PlainWeight : Weight {
  explicit PlainWeight(const WeightSource& source);

  std::vector<std::vector<double>> values;  // by output, after quantisation
  std::vector<float> bias;
  std::vector<LoraTerm> lora;
};

void run(const EmbedOp& op);
void run(const RmsNormOp& op);
void run(const CopyRowsOp& op);
void run(const MatmulOp& op);
void run(const RopeAndStoreKvOp& op);
void run(const AttentionOp& op);
void run(const MlaAttentionOp& op);

float convolve(const Convolution& conv);
void delta_chunk(const DeltaChunk& chunk);
void copy_cell(KvCache cache, int from, int to);

}  // namespace forerun::reference
