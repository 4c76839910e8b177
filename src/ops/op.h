#pragma once

#include <variant>

#include "ops/interop/cache.h"
#include "ops/interop/drafting.h"
#include "ops/interop/sampling.h"
#include "ops/interop/trees.h"
#include "ops/interop/verify.h"
#include "ops/layer/attention.h"
#include "ops/layer/compressor.h"
#include "ops/layer/context_parallel.h"
#include "ops/layer/delta_net.h"
#include "ops/layer/delta_rule.h"
#include "ops/layer/dense.h"
#include "ops/layer/elementwise.h"
#include "ops/layer/encoder.h"
#include "ops/layer/gating.h"
#include "ops/layer/group_norm.h"
#include "ops/layer/image_rows.h"
#include "ops/layer/indexer.h"
#include "ops/layer/mla.h"
#include "ops/layer/moe.h"
#include "ops/layer/moe_dispatch.h"
#include "ops/layer/ngram_embedding.h"
#include "ops/layer/sharded_kv.h"
#include "ops/layer/short_conv.h"
#include "ops/layer/sparse_gqa.h"
#include "ops/layer/streams.h"
#include "ops/layer/vision.h"
#include "ops/layer/window_mla.h"
#include "ops/speculate/accept.h"
#include "ops/speculate/accepted_rows.h"
#include "ops/speculate/assistant.h"
#include "ops/speculate/block_draft.h"
#include "ops/speculate/build_batch.h"
#include "ops/speculate/draft_top_k.h"
#include "ops/speculate/expand_tree.h"
#include "ops/speculate/logprobs.h"
#include "ops/speculate/lookup.h"
#include "ops/speculate/mask_batch.h"
#include "ops/speculate/sample.h"
#include "ops/speculate/scripted_draft.h"
#include "ops/speculate/trim_trees.h"
#include "ops/speculate/unread_tokens.h"

// An op is a struct of views, which Backend::enqueue() runs. There are two kinds:
// - A kernel op has only data. Every back end implements it, and tests/backend/ checks each against the
//   reference back end. The build fails if an implementation or the conformance cases are missing.
// - A portable op carries its own body, which a CPU loops over and a GPU launches for each of its items().
namespace forerun {

// clang-format off
using Op = std::variant<
    // Kernel ops.
    EmbedOp, RmsNormOp, CopyRowsOp, MatmulOp, NormedMatmulOp, RopeAndStoreKvOp, AttentionOp, MoveKvOp,
    MlaAttentionOp, IndexerTopKOp, MoeRouteOp, RoutedMatmulOp, CausalConvOp, DeltaRuleOp, FinishDeltaRuleOp, LookupOp,
    DraftTopKOp, ExpandTreeOp, TrimTreesOp, SampleOp, LogprobsOp,
    // Portable ops of layers: element-wise, attention, recurrent, MoE and hyper-connections.
    ScaleAddOp, ZeroOp, ZeroFirstPositionOp, SigmoidGateOp, ActivationOp, SoftcapOp, PerLayerInputOp, SumSquaresOp,
    GroupRmsNormOp,
    RopeTableOp, ScaleQueriesOp, MapToWindowBlocksOp, MlaStoreOp, MlaSplitQueryOp, MlaPrepareOp, MlaMoveKvOp,
    ConcatGroupsOp, IndexerRopeOp, WindowMlaStoreOp, WindowMlaQueryOp, InverseRopeOp, StoreCellsOp, CompressOp,
    SparseStoreKvOp, SparseQueryOp, GateHeadsOp,
    SaveDeltaInputsOp, CopyStateOp, MambaGateOp, ShortConvOp, StoreTokenIdsOp, NgramLookupOp, NgramGateOp, NgramConvOp,
    RouterTopKOp, SortByExpertOp, MoePermuteOp, MoeCombineOp, ScaleRoutingWeightsOp,
    FillStreamsOp, StackStreamsOp, MeanStreamsOp, InjectBranchOp, ReadStreamsOp, WriteStreamsOp,
    // Portable ops of encoders and pooling.
    LayOutPromptsOp, AddPositionsOp, LayerNormOp, PoolOp,
    // Portable ops of vision towers, and of their rows in a prompt.
    LayOutPatchesOp, CutPatchesOp, AddSquarePositionsOp, AddAxisPositionsOp, JoinPatchesOp, AveragePatchesOp, ClampOp,
    MultiplyOp, FindImageRowsOp, SeeWholeImagesOp, PlaceImageRowsOp,
    // Portable ops of tensor, expert and context parallelism.
    SumPartsOp, DispatchLayoutOp, DispatchPackOp, KeepLocalExpertsOp, ZigzagRunsOp, ZigzagRowsOp, CopyColumnsOp,
    ShardBatchOp, JoinQueriesOp, PackPartialsOp, MergePartialsOp, KeepBestOfAllRanksOp,
    // Portable ops of a round.
    AssignBlocksOp, InitTreesOp, CountRowsOp, PlaceRowsOp, BuildBatchOp, AcceptTokensOp,
    // Portable ops of drafters.
    StartExpansionOp, CountAcceptedRowsOp, MapAcceptedRowsOp, BuildMaskBatchOp, CountUnreadTokensOp,
    MarkTokensReadOp, LinkLevelOp, BuildBlockBatchOp, MapBlockRowsOp, MaskOldRowsOp, BlockConvOp, MarkovMixOp,
    BuildRootBatchOp, ScatterClusterLogitsOp, ScriptedDraftOp,
    // The ops behind forerun.ops, on other engines' layouts.
    interop::LayOutTreesOp, interop::LayOutLevelOp, interop::PackSlotsOp, interop::CatchUpOp,
    interop::DropRejectedOp, interop::PadRejectedOp, interop::VerifyOp, interop::TruncateOp,
    interop::SampleKeyedOp, interop::RejectChainsOp, interop::CommitCellsOp,
    interop::CompactCacheOp<interop::WideUnit>, interop::CompactCacheOp<char>, interop::PlanBatchOp,
    interop::NoteOutcomesOp>;
// clang-format on

// The signature of a portable op's body tells how it is run: by one thread for each item, by a team of
// threads for each item (see team.h), or as interop/items.h describes.
template <class T>
concept PerThreadOp = requires(const T& op) { op(0); };
template <class T>
concept PerTeamOp = requires(const T& op, SoloTeam& team) { op(team, 0); };
template <class T>
concept InteropOp = interop::ScansVocabulary<T> ||
                    requires(const T& op, SoloTeam& team, interop::Item item) { op(team, item); };

template <class T>
concept PortableOp = PerThreadOp<T> || PerTeamOp<T> || InteropOp<T>;

}  // namespace forerun
