#include "backend/reference/reference_backend.h"

#include <utility>
#include <vector>

#include "backend/host_backend.h"
#include "backend/host_delta_net.h"
#include "backend/reference/plain_layers.h"
#include "backend/reference/plain_speculation.h"
#include "forerun/error.h"
#include "ops/team.h"

namespace forerun {
namespace {

struct PlainTeam : SoloTeam {
  static LogitSummary summarize(const float* logits, int size) {
    const float* best = std::max_element(logits, logits + size);
    double sum = 0;
    for (int token = 0; token < size; ++token) sum += std::exp(logits[token] - *best);
    return {static_cast<Token>(best - logits), *best, static_cast<float>(std::log(sum))};
  }
};

class ReferenceBackend final : public HostBackend {
 public:
  const BackendTraits& traits() const override { return traits_; }
  std::unique_ptr<Ceilings> ceilings() override { throw Error("the reference back end is not for timing"); }

  std::unique_ptr<Weight> pack(const WeightSource& source) override {
    return std::make_unique<reference::PlainWeight>(source);
  }

  // HostBackend::download() calls this too.
  void upload(void* device, const void* host, std::size_t bytes) override {
    FORERUN_CHECK(!capturing_);
    HostBackend::upload(device, host, bytes);
  }

  Graph capture(const std::function<void()>& enqueue_ops) override {
    capturing_ = true;
    enqueue_ops();
    capturing_ = false;
    return [this, ops = std::exchange(captured_, {})] {
      for (const Op& op : ops) enqueue(op);
    };
  }

  int head_stride(Heads heads) const override { return heads.head_dim; }
  std::size_t attention_scratch_bytes(Heads, const AttentionSpace&) const override { return 0; }
  std::size_t sample_scratch_bytes(int) const override { return 0; }

  void enqueue(const Op& op) override {
    if (capturing_) return captured_.push_back(op);
    std::visit([](const auto& own) { run(own); }, op);
  }

 private:
  template <class T>
  static void run(const T& op) {
    reference::run(op);
  }
  static void run(const MoveKvOp& op) {
    for_each_cell_move(op, [&](int from, int to) { reference::copy_cell(op.cache, from, to); });
  }
  static void run(const IndexerTopKOp& op) {
    for (int row = 0; row < op.batch.rows.size; ++row) indexer_top_k_at(op, row);
  }
  static void run(const NormedMatmulOp& op) {
    run(op.norm);
    run(op.matmul);
  }

  static void run(const RoutedMatmulOp& op) {
    run(op.route);
    run(op.matmul);
  }

  static void run(const MoeRouteOp& op) {
    run(op.router);
    run(op.sort);
    run(op.permute);
  }
  static void run(const CausalConvOp& op) {
    convolve_heads(op, 0, op.pass.batch.rows.size * op.heads(), reference::convolve);
  }

  static void run(const FinishDeltaRuleOp& op) {
    run(op.save);
    run(op.norm);
  }

  static void run(const DeltaRuleOp& op) {
    for (int item = 0; item < op.sequences() * op.pass.cache.shape.value_heads; ++item)
      run_delta_rule(op, item, reference::delta_chunk);
  }
  static void run(const ExpandTreeOp& op) {
    SoloTeam team;
    ExpandScratch scratch;
    for (int seq = 0; seq < op.seqs.size; ++seq) expand_level(team, op, seq, seq * op.width, scratch);
    op.next_rows[0] = op.seqs.size * op.width;
  }
  template <PortableOp T>
  static void run(const T& op) {
    run_items(op, 0, op.items(), PlainTeam{});
  }

  BackendTraits traits_{.name = "reference",
                        .detail = "plain loops",
                        .activations = DType::kF32,
                        .queries = DType::kF32,
                        .round_mode = RoundMode::kAhead,
                        .host_visible_memory = false,
                        .cheap_rows = 32,
                        .prefill_chunk = 64,
                        .max_batch = 8};
  bool capturing_ = false;
  std::vector<Op> captured_;
};

}  // namespace

std::unique_ptr<Backend> make_reference_backend() { return std::make_unique<ReferenceBackend>(); }

}  // namespace forerun
