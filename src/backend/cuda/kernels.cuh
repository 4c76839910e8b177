#pragma once

#include <memory>

#include "backend/backend.h"
#include "backend/cuda/stream.cuh"
#include "backend/cuda/weight_tiles.cuh"

// The launchers of the ops' CUDA kernels.
namespace forerun::cuda {

// Scratch for quantised activations, laid out like their source matrix. A larger matmul is run in parts.
struct ByteInputs {
  static constexpr int kBytes = 128 << 20;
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

// Each part is null until a weight needs it.
struct MatmulScratch {
  static constexpr int kHalfValues = 4 << 20;

  ByteInputs quantized;
  ShrunkInputs shrunk;
  float* halves;  // for the results of WeightTiles::halves. A larger matmul is run in parts.
};

void run(Stream& stream, const MatmulOp& op, const MatmulScratch& scratch);
void run(Stream& stream, const NormedMatmulOp& op, const MatmulScratch& scratch);
void run(Stream& stream, const RoutedMatmulOp& op, const MatmulScratch& scratch);
void run(Stream& stream, const EmbedOp& op);
void run(Stream& stream, const RmsNormOp& op);
void run(Stream& stream, const CopyRowsOp& op);
void run(Stream& stream, const RopeAndStoreKvOp& op);  // a KV tile is [key][element]
void run(Stream& stream, const MoveKvOp& op);
void run(Stream& stream, const AttentionOp& op);
void run(Stream& stream, const MlaAttentionOp& op);
void run(Stream& stream, const IndexerTopKOp& op);
void run(Stream& stream, const CausalConvOp& op);
void run(Stream& stream, const DeltaRuleOp& op);
void run(Stream& stream, const FinishDeltaRuleOp& op);
void run(Stream& stream, const MoeRouteOp& op);
void run(Stream& stream, const LookupOp& op);
void run(Stream& stream, const DraftTopKOp& op);
void run(Stream& stream, const ExpandTreeOp& op);
void run(Stream& stream, const TrimTreesOp& op);
void run(Stream& stream, const SampleOp& op);  // its scratch holds one team for each multiprocessor
void run(Stream& stream, const LogprobsOp& op);
void launch_portable(Stream& stream, const Op& op);  // `op` must hold a portable op

// These portable ops have kernels that are faster than their bodies.
template <class T>
concept HasOwnKernel =
    std::same_as<T, MoeCombineOp> || std::same_as<T, LayerNormOp> || std::same_as<T, ActivationOp>;
void run(Stream& stream, const MoeCombineOp& op);
void run(Stream& stream, const LayerNormOp& op);
void run(Stream& stream, const ActivationOp& op);

constexpr int kMaxTopK = 16;  // of the MoE kernels; more choices take the portable ops
constexpr int kMaxMlaKeyWidth = 576;
constexpr int kMaxIndexHeadDim = 256;
constexpr int kMaxIndexHeads = 128;
std::size_t attention_scratch_bytes(const Stream& stream, Heads heads, const AttentionSpace& space);
// The launch shape for scanning rows of logits, with a ClusterTeam for each blockIdx.y.
Launch logit_scan_launch(const Stream& stream, int teams, int columns);
void launch_interop(Stream& stream, const Op& op);

std::unique_ptr<Link> make_link(Stream& stream, int rank, int size, Link& hosts);
std::unique_ptr<Ceilings> make_ceilings(Stream& stream);
std::unique_ptr<Meter> make_meter(Stream& stream);
std::unique_ptr<Offloader> make_offloader(Stream& stream, const OffloadLayout& layout);

}  // namespace forerun::cuda
