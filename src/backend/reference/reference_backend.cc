#include "backend/reference/reference_backend.h"

#include <optional>
#include <utility>
#include <vector>

#include "backend/host_backend.h"
#include "backend/reference/plain_layers.h"
#include "backend/reference/plain_speculation.h"
#include "forerun/error.h"
#include "ops/team.h"

namespace forerun {
namespace {

using reference::PlainWeight;

class ReferenceBackend final : public HostBackend {
 public:
  const BackendTraits& traits() const override { return traits_; }
  std::unique_ptr<Ceilings> ceilings() override { throw Error("the reference back end is not for timing"); }

  std::unique_ptr<Weight> pack(const WeightSource& source) override {
    return std::make_unique<PlainWeight>(source);
  }

  void upload(void* device, const void* host, std::size_t bytes) override {
    FORERUN_CHECK(!capturing_);
    HostBackend::upload(device, host, bytes);
  }

  void download(void* target, const void* device, std::size_t bytes) override {
    FORERUN_CHECK(!capturing_);
    HostBackend::download(target, device, bytes);
  }

  Graph capture(const std::function<void()>& enqueue_ops) override {
    capturing_ = true;
    enqueue_ops();
    capturing_ = false;
    return [ops = std::exchange(captured_, {})] {
      for (const auto& op : ops) op();
    };
  }

  int head_stride(Heads heads) const override { return heads.width; }
  std::size_t attention_scratch_bytes(Heads, const AttentionSpace&) const override { return 0; }
  std::size_t pick_scratch_bytes(int) const override { return 0; }

  void run(const Rule& rule, int count) override {
    enqueue([=] { loop_over(rule, count); });
  }
  void run_teams(const RowRule& rule, int count) override {
    enqueue([=] { loop_over(rule, 0, count); });
  }
  void embed(const Weight& table, DeviceSpan<Row> rows, Matrix out) override {
    enqueue([=, &table] { reference::embed(static_cast<const PlainWeight&>(table), rows, out); });
  }
  void rms_norm(Matrix in, Norm norm, Matrix out, RowMap rows) override {
    enqueue([=] { reference::rms_norm(in, norm, out, rows); });
  }
  void grouped_matmul(Matrix in, const Weight& weight, RowGroups groups, Matrix out, Write write) override {
    enqueue(
        [=, &weight] { reference::matmul(in, static_cast<const PlainWeight&>(weight), groups, out, write); });
  }
  void rotate_and_store(Matrix projected, const Rotary& rotary, KvLayer cache, const Batch& batch,
                        Matrix queries) override {
    enqueue([=] { reference::rotate_and_store(projected, rotary, cache, batch, queries); });
  }
  void attend(Matrix queries, KvLayer cache, const Batch& batch, const AttentionSpace&, Matrix out) override {
    enqueue([=] { reference::attend(queries, cache, batch, out); });
  }
  void select_keys(const IndexJob& job) override {
    enqueue([=] {
      for (int row = 0; row < job.batch.rows.size; ++row) select_keys_of(job, row);
    });
  }
  void attend_latent(const LatentJob& job) override {
    enqueue([=] { reference::attend_latent(job); });
  }
  void scan(const ScanJob& job) override {
    enqueue([=] {
      for (int item = 0; item < job.items(); ++item) scan_item(job, item, reference::delta_step);
    });
  }
  void lookup(const LookupJob& job) override {
    enqueue([=] { reference::lookup(job); });
  }
  void guess(const GuessJob& job) override {
    enqueue([=] { reference::guess(job); });
  }
  int grow(const GrowJob& job) override {
    enqueue([=] {
      SoloTeam team;
      Nursery nursery;
      for (int turn = 0; turn < job.turns.size; ++turn)
        grow_level(team, job, turn, turn * job.width, nursery);
    });
    return job.turns.size * job.width;
  }
  void trim(const TrimJob& job) override {
    enqueue([=] { reference::trim(job); });
  }
  void pick(const PickJob& job) override {
    enqueue([=] { reference::pick(job); });
  }
  void score(const ScoreJob& job) override {
    enqueue([=] { reference::score(job); });
  }
  void move_kv(KvCache cache, const Batch& batch, DeviceSpan<Outcome> outcomes) override {
    enqueue([=] {
      for_each_cell_move(batch, outcomes, [&](int from, int to) { reference::copy_cell(cache, from, to); });
    });
  }
  void run_op(const ops::Rule&) override { throw Error("the reference back end serves no other engine"); }

 private:
  void enqueue(std::function<void()> op) {
    if (capturing_) {
      captured_.push_back(std::move(op));
    } else {
      op();
    }
  }

  BackendTraits traits_{.name = "reference",
                        .detail = "plain loops",
                        .activations = DType::kF32,
                        .queries = DType::kF32,
                        .queued = true,
                        .cheap_rows = 32,
                        .prompt_chunk = 64,
                        .max_batch = 8};
  bool capturing_ = false;
  std::vector<std::function<void()>> captured_;
};

}  // namespace

std::unique_ptr<Backend> make_reference_backend() { return std::make_unique<ReferenceBackend>(); }

}  // namespace forerun
