// Bindings for the ops of ops/interop/, which work on other engines' layouts.
#include "ops/op.h"
#include "python/arguments.h"

namespace forerun::python {
namespace {

using namespace interop;

Paging paging_in(const Arguments& a) { return {a["lengths"], a["block_table"], a["block_size"].integer()}; }

TargetRows target_in(const Arguments& a) {
  return {{a["target_starts"], a["target_tokens"].size(0)}, a["target_tokens"], a["next_tokens"]};
}

VerifiedChains chains_in(const Arguments& a) { return {target_in(a), a["draft_ends"], a["counts"]}; }
KeptRows kept_in(const Arguments& a) { return {a["rows"], a["tokens"], a["starts"], a["last_rows"]}; }

}  // namespace

OpTable interop_ops() {
  OpTable ops;
  ops["tree_layout"] = [](Backend& backend, const Arguments& a) {
    backend.enqueue(LayOutTreesOp{a["paths"], a["masks"], a["offsets"], a["parents"], a["leaves"],
                                  a["children"], a["sizes"]});
  };
  ops["level_inputs"] = [](Backend& backend, const Arguments& a) {
    backend.enqueue(LayOutLevelOp{a["paths"], a["drafts"], a["level"].integer(), a["nodes"], a["tokens"],
                                  a["parents"], a["offsets"], a["masks"], a["sizes"]});
  };
  ops["pack_slots"] = [](Backend& backend, const Arguments& a) {
    backend.enqueue(
        PackSlotsOp{a["table"], a["sizes"], a["slots"], a["fill"].integer(), a["packed"], a["starts"]});
  };
  ops["catch_up_inputs"] = [](Backend& backend, const Arguments& a) {
    backend.enqueue(CatchUpOp{target_in(a), a["is_prompt"], a["path"], a["counts"], paging_in(a), kept_in(a),
                              a["positions"], a["slots"]});
  };
  ops["drop_rejected"] = [](Backend& backend, const Arguments& a) {
    backend.enqueue(DropRejectedOp{chains_in(a), kept_in(a)});
  };
  ops["pad_rejected"] = [](Backend& backend, const Arguments& a) {
    backend.enqueue(PadRejectedOp{chains_in(a), a["tokens"], a["last_rows"]});
  };
  ops["verify"] = [](Backend& backend, const Arguments& a) {
    backend.enqueue(VerifyOp{a["drafts"], a["parents"], a["draft_counts"], a["targets"], a["tokens"],
                             a["path"], a["counts"]});
  };
  ops["truncate"] = [](Backend& backend, const Arguments& a) {
    backend.enqueue(TruncateOp{a["tokens"], a["emitted"], a["room"], a["eos_tokens"], a["ignore_eos"],
                               a["stop_tokens"], a["counts"], a["finish"]});
  };
  ops["sample"] = [](Backend& backend, const Arguments& a) {
    backend.enqueue(SampleKeyedOp{a["logits"].matrix(), a["seeds"], a["positions"], a["temperature"],
                                  a["top_k"], a["top_p"], a["min_p"], a["tokens"], a["logprobs"]});
  };
  ops["reject_chain"] = [](Backend& backend, const Arguments& a) {
    backend.enqueue(RejectChainsOp{a["drafts"], a["draft_counts"], a["target_probs"].matrix(),
                                   a["draft_probs"].matrix(), a["seeds"], a["positions"], a["tokens"],
                                   a["path"], a["counts"]});
  };
  ops["commit_slots"] = [](Backend& backend, const Arguments& a) {
    backend.enqueue(CommitCellsOp{paging_in(a), a["counts"], a["positions"], a["slots"]});
  };
  ops["compact_kv"] = [](Backend& backend, const Arguments& a) {
    const Argument& bytes = a["cache"];
    const ForeignCache cache{
        bytes.data<char>(), bytes.size(0),
        bytes.size(1),      bytes.size(3),
        bytes.size(4),      {bytes.stride(0), bytes.stride(1), bytes.stride(2), bytes.stride(3)}};
    std::uintptr_t all = reinterpret_cast<std::uintptr_t>(cache.data) | cache.head_bytes;
    for (const std::int64_t stride : cache.strides) all |= stride;
    if (all % sizeof(WideUnit) == 0)
      return backend.enqueue(CompactCacheOp<WideUnit>{cache, paging_in(a), a["path"], a["counts"]});
    backend.enqueue(CompactCacheOp<char>{cache, paging_in(a), a["path"], a["counts"]});
  };
  return ops;
}

}  // namespace forerun::python
