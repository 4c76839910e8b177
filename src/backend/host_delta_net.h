#pragma once

#include "ops/layer/delta_net.h"
#include "ops/layer/delta_rule.h"

// The loops of a Gated DeltaNet's kernel ops on the host. The back end gives the arithmetic.
namespace forerun {

// One item is a row and a head. `convolve` returns the sum of its results' squares.
void convolve_heads(const CausalConvOp& op, int begin, int end, float (*convolve)(const Convolution&));

// One item is a sequence and a value head.
void run_delta_rule(const DeltaRuleOp& op, int item, void (*run_chunk)(const DeltaChunk&));

}  // namespace forerun
