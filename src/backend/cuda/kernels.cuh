#pragma once

#include <memory>

#include "backend/backend.h"
#include "backend/cuda/stream.cuh"
#include "backend/cuda/weight_tiles.cuh"

// The launchers of the ops' CUDA kernels.
namespace forerun::cuda {

// Scratch for quantised activations, laid out like their source matrix. A larger matmul is run in parts.
struct ByteInputs {
  static constexpr int kBytes = 64 << 20;
  static constexpr int kRows = 1 << 15;

  std::uint8_t* bytes;
  float* scales;  // of each row
};

void round_to_bytes(Stream& stream, Matrix in, Precision precision, ByteInputs out);

// Scratch for a LoRA's A x. A matmul with more rows is run in parts.
struct ShrunkInputs {
  static constexpr int kValues = 8 << 20;
  static constexpr int kRows = 1 << 15;
  static constexpr int kPolledValues = 8 << 10;
  Bf16* values;
  Bf16* polled;  // two buffers, for matmuls that compute A x while they run
};

void adapt_embeddings(Stream& stream, const LoraView& lora, DeviceSpan<Row> rows, Matrix out);

void matmul(Stream& stream, Matrix in, const WeightTiles& weight, RowGroups groups, Matrix out, Write write,
            ByteInputs room, ShrunkInputs shrunk);
// Fast paths for MoE. With too many rows or experts they return false, and the portable ops must run.
bool try_moe_combine(Stream& stream, const MoeCombineOp& op);
bool try_moe_route(Stream& stream, const MoeRouteOp& op);

void embed(Stream& stream, const WeightTiles& table, DeviceSpan<Row> rows, Matrix out);
void rms_norm(Stream& stream, Matrix in, Norm norm, Matrix out, RowMap rows);

// A KV tile is [key][element].
void rope_and_store_kv(Stream& stream, Matrix projected, const Rotary& rotary, KvLayer cache,
                       const Batch& batch, Matrix queries);
void move_kv(Stream& stream, KvCache cache, const Batch& batch, DeviceSpan<Outcome> outcomes);

std::size_t attention_scratch_bytes(Heads heads, const AttentionSpace& space);
void attend(Stream& stream, Matrix queries, KvLayer cache, const Batch& batch, const AttentionSpace& space,
            Matrix out);
constexpr int kWidestMlaKey = 576;
constexpr int kWidestIndexKey = 128;
constexpr int kMostIndexHeads = 128;
void indexer_top_k(Stream& stream, const IndexerTopKOp& op);
void mla_attention(Stream& stream, const MlaAttentionOp& op);

// `op` must hold a portable op.
void launch_portable(Stream& stream, const Op& op);
void delta_rule(Stream& stream, const DeltaRuleOp& op);
void lookup(Stream& stream, const LookupOp& op);
void draft_top_k(Stream& stream, const DraftTopKOp& op);
void expand_tree(Stream& stream, const ExpandTreeOp& op);
void trim_trees(Stream& stream, const TrimTreesOp& op);
// Launches at most one team per multiprocessor, which is what the scratch is sized for.
void sample_tokens(Stream& stream, const SampleOp& op);
void compute_logprobs(Stream& stream, const LogprobsOp& op);
// The launch shape for scanning rows of logits, with a ClusterTeam for each blockIdx.y.
Launch logit_scan_launch(const Stream& stream, int teams, int columns);
void launch_interop(Stream& stream, const Op& op);

std::unique_ptr<Link> make_link(Stream& stream, int rank, int size, Link& hosts);
std::unique_ptr<Ceilings> make_ceilings(Stream& stream);
std::unique_ptr<Meter> make_meter(Stream& stream);

}  // namespace forerun::cuda
