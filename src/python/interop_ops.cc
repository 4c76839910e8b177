// Bindings for the portable ops, each of which is one op struct.
#include "ops/op.h"
#include "python/arguments.h"

namespace forerun::python {
namespace {

interop::Paging paging_in(const Arguments& a) {
  return {a["lengths"], a["block_table"], a["block_size"].integer()};
}

interop::TargetRows target_in(const Arguments& a) {
  return {{a["target_starts"], a["target_tokens"].size(0)}, a["target_tokens"], a["next_tokens"]};
}

interop::VerifiedChains chains_in(const Arguments& a) { return {target_in(a), a["draft_ends"], a["counts"]}; }
interop::KeptRows kept_in(const Arguments& a) {
  return {a["rows"], a["tokens"], a["starts"], a["last_rows"]};
}

Op tree_layout(const Arguments& a) {
  return interop::LayOutTreesOp{a["paths"],  a["masks"],    a["offsets"], a["parents"],
                                a["leaves"], a["children"], a["sizes"]};
}

Op level_inputs(const Arguments& a) {
  return interop::LayOutLevelOp{a["paths"],   a["drafts"],  a["level"].integer(), a["nodes"], a["tokens"],
                                a["parents"], a["offsets"], a["masks"],           a["sizes"]};
}

Op pack_slots(const Arguments& a) {
  return interop::PackSlotsOp{a["table"],          a["sizes"],  a["slots"],
                              a["fill"].integer(), a["packed"], a["starts"]};
}

Op catch_up_inputs(const Arguments& a) {
  return interop::CatchUpOp{target_in(a), a["is_prompt"], a["path"],      a["counts"],
                            paging_in(a), kept_in(a),     a["positions"], a["slots"]};
}

Op drop_rejected(const Arguments& a) { return interop::DropRejectedOp{chains_in(a), kept_in(a)}; }
Op pad_rejected(const Arguments& a) {
  return interop::PadRejectedOp{chains_in(a), a["tokens"], a["last_rows"]};
}

Op verify(const Arguments& a) {
  return interop::VerifyOp{a["drafts"], a["parents"], a["draft_counts"], a["targets"],
                           a["tokens"], a["path"],    a["counts"]};
}

Op truncate(const Arguments& a) {
  return interop::TruncateOp{a["tokens"],     a["emitted"],     a["room"],   a["eos_tokens"],
                             a["ignore_eos"], a["stop_tokens"], a["counts"], a["finish"]};
}

Op sample_keyed(const Arguments& a) {
  return interop::SampleKeyedOp{a["logits"].matrix(), a["seeds"],  a["positions"],
                                a["temperature"],     a["top_k"],  a["top_p"],
                                a["min_p"],           a["tokens"], a["logprobs"]};
}

Op reject_chain(const Arguments& a) {
  return interop::RejectChainsOp{a["drafts"],
                                 a["draft_counts"],
                                 a["target_probs"].matrix(),
                                 a["draft_probs"].matrix(),
                                 a["seeds"],
                                 a["positions"],
                                 a["tokens"],
                                 a["path"],
                                 a["counts"]};
}

Op commit_slots(const Arguments& a) {
  return interop::CommitCellsOp{paging_in(a), a["counts"], a["positions"], a["slots"]};
}

Op compact_kv(const Arguments& a) {
  const Argument& bytes = a["cache"];
  const interop::ForeignCache cache{
      bytes.data<char>(), bytes.size(0),
      bytes.size(1),      bytes.size(3),
      bytes.size(4),      {bytes.stride(0), bytes.stride(1), bytes.stride(2), bytes.stride(3)}};
  std::uintptr_t all = reinterpret_cast<std::uintptr_t>(cache.data) | cache.head_bytes;
  for (const std::int64_t stride : cache.strides) all |= stride;
  if (all % sizeof(interop::WideUnit) == 0)
    return interop::CompactCacheOp<interop::WideUnit>{cache, paging_in(a), a["path"], a["counts"]};
  return interop::CompactCacheOp<char>{cache, paging_in(a), a["path"], a["counts"]};
}

template <Op (*Make)(const Arguments&)>
void run_op(Backend& backend, const Arguments& arguments) {
  backend.enqueue(Make(arguments));
}

}  // namespace

OpTable interop_ops() {
  return {{"tree_layout", run_op<tree_layout>},
          {"level_inputs", run_op<level_inputs>},
          {"pack_slots", run_op<pack_slots>},
          {"catch_up_inputs", run_op<catch_up_inputs>},
          {"drop_rejected", run_op<drop_rejected>},
          {"pad_rejected", run_op<pad_rejected>},
          {"verify", run_op<verify>},
          {"truncate", run_op<truncate>},
          {"sample", run_op<sample_keyed>},
          {"reject_chain", run_op<reject_chain>},
          {"commit_slots", run_op<commit_slots>},
          {"compact_kv", run_op<compact_kv>}};
}

}  // namespace forerun::python
