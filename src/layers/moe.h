#pragma once

#include <memory>
#include <string>

#include "layers/expert_dispatcher.h"
#include "layers/mlp.h"

namespace forerun {

// The names of an MoE layer's tensors, after its builder's prefix.
struct MoeNames {
  std::string router = "gate";
  std::string experts = "experts";
  // Under `experts`, a checkpoint has either a module for each expert, or these two tensors for all of them.
  std::string stacked_gate_up = "gate_up_proj";
  std::string stacked_down = "down_proj";
  bool always_stacked = false;  // else the checkpoint's names show which
  std::string shared = "shared_experts";
  // These are empty if the model has none.
  std::string shared_gate;    // a sigmoid gate on the shared expert
  std::string router_bias;    // steers the choice of experts, and not their weights
  std::string expert_scales;  // a factor on each expert's weight
  std::string hash_table;     // for hash routing: each token's experts
};

struct MoeConfig {
  Routing routing;
  MlpConfig expert;             // its `bias` also applies to the router, and its `names` to the shared expert
  int shared_intermediate = 0;  // the width of a shared expert, which every row goes through
  MoeNames names;
  int router_inputs = expert.hidden;  // more than that if the experts work in a latent space
  int vocabulary = 0;                 // the rows of names.hash_table
};

// A mixture of experts (MoE). Rows are sorted by expert and go through two grouped GEMMs; the counts stay on
// the device. Expert parallelism gives each rank some experts, and with more ranks than --ep, each expert is
// also split by its width. On one rank, a shared expert of the routed experts' shape and format runs as one
// more of them.
class Moe final : public Sublayer {
 public:
  Moe(const Builder& b, const MoeConfig& config);

  // `out` must come from add_to().
  void operator()(const Forward& f, const LinearInput& in, Output out) const override;
  // Adds only the routed experts' results to `sum`. The router reads `router_in`.
  void add_routed(const Forward& f, Matrix in, const LinearInput& router_in, Matrix sum) const;

  ExpertFormat format() const;
  std::size_t expert_bytes() const { return (gate_up_->bytes + down_->bytes) / gate_up_->groups; }
  bool is_on_host() const { return down_->placement == Placement::kHost; }
  int experts_per_row() const { return routing_.choices(); }
  // A counter of the experts that have had rows, in all layers and passes so far.
  DeviceSpan<std::uint32_t> touched(const Workspace& workspace) const { return workspace[buffers_].touched; }

 private:
  struct Buffers {
    Buffers(const ScratchAllocator& allocator, const MoeConfig& config, int experts, int intermediate);

    Matrix logits;
    DeviceTable<ExpertChoice> choices;
    DeviceTable<std::uint32_t> sort_keys;
    DeviceSpan<std::uint32_t> counts;
    DeviceSpan<int> starts;
    DeviceSpan<std::uint32_t> touched;
    // These have a row for each choice, sorted by expert.
    DeviceSpan<int> sources;
    Matrix inputs;
    Matrix ungated;  // only for experts without a gate
    Matrix intermediate;
    Matrix results;
    // For expert parallelism. Received rows run in parts of up to `max_served`.
    DispatchBuffers dispatch;
    std::optional<AllReduceScratch> latent_sums;  // in place of the workspace's, if the experts are narrower
    int max_served;
    DeviceTable<ExpertChoice> served_choices;
  };

  void load(WeightLoader& loader, const Builder& b, const MoeConfig& config);
  std::pair<LinearRows, LinearRows> read_routed(WeightLoader& loader, const Builder& b,
                                                const MoeConfig& config) const;
  LinearRows read_stacked(WeightLoader& loader, const std::string& name, int halves, Slice outputs,
                          Slice inputs, bool has_bias) const;
  DeviceTable<ExpertChoice> choices(const Forward& f) const {
    return {f[buffers_].choices.data, routing_.choices()};
  }
  RouterTopKOp run_router(const Forward& f, const LinearInput& in, DeviceSpan<Row> rows) const;
  SortByExpertOp sort_by_expert(const Forward& f, DeviceTable<ExpertChoice> chosen,
                                DeviceSpan<int> sources) const;
  void scale_weights(const Forward& f, int rows) const;
  MatmulOp first_matmul(const Forward& f, int tokens) const;
  void finish_experts(const Forward& f, const MoeCombineOp& combine) const;
  void serve(const Forward& f, Matrix in, ChoiceRows choices, Matrix out) const;

  Routing routing_;
  Slice experts_;
  Slice intermediate_;
  ActivationOp::Function activation_;  // of experts without a gate
  Linear router_;  // on one rank, its last output is the shared expert's gate, if there is one
  const float* router_bias_ = nullptr;
  const float* expert_scales_ = nullptr;
  WeightPtr gate_up_;
  WeightPtr down_;
  Scratch<Buffers> buffers_;
  bool groups_shared_ = false;
  std::unique_ptr<Mlp> shared_;          // unused if groups_shared_
  std::unique_ptr<Linear> shared_gate_;  // only with several ranks, whose routers see only some rows
  Scratch<Matrix> shared_gate_logit_;
};

// The MoE if there is one, and otherwise the MLP.
inline std::unique_ptr<Sublayer> make_mlp_or_moe(const Builder& b, const MlpConfig& mlp,
                                                 const std::optional<MoeConfig>& moe) {
  if (moe) return std::make_unique<Moe>(b, *moe);
  return std::make_unique<Mlp>(b, mlp);
}

}  // namespace forerun
