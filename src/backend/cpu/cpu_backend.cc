#include "backend/cpu/cpu_backend.h"

#include <fstream>
#include <string>
#include <utility>
#include <vector>

#include "backend/cpu/cpu_ceilings.h"
#include "backend/cpu/kv_tiles.h"
#include "backend/cpu/products.h"
#include "backend/host_backend.h"
#include "ops/interop/interop.h"
#include "ops/team.h"

namespace forerun::cpu {
namespace {

std::string processor_name() {
  std::ifstream info("/proc/cpuinfo");
  for (std::string line; std::getline(info, line);) {
    if (line.starts_with("model name\t: ")) return line.substr(line.find(':') + 2);
  }
  return "CPU";
}

struct SimdTeam : SoloTeam {
  const Kernels& kernels;

  LogitSummary summarize(const float* logits, int size) const {
    const Summary summary = kernels.summarize(logits, size);
    return {summary.best, logits[summary.best], summary.log_sum};
  }
  friend float convolve(SimdTeam& team, const Convolution& job) { return team.kernels.convolve(job); }
};

class CpuBackend final : public HostBackend {
 public:
  CpuBackend(int threads, const Kernels& kernels)
      : kernels_(kernels),
        pool_(threads),
        traits_{.name = "cpu",
                .detail = processor_name() + ", " + kernels.name + ", " + std::to_string(threads) +
                          (threads == 1 ? " thread" : " threads"),
                .arithmetic = kernels.name,
                .activations = kernels.bf16_activations ? DType::kBf16 : DType::kF32,
                .queries = DType::kF32,
                .queued = false,
                .cheap_rows = kernels.cheap_rows,
                .prompt_chunk = 128,
                .max_batch = 32,
                .drafters = Precision::kInt8} {}

  const BackendTraits& traits() const override { return traits_; }
  std::unique_ptr<Ceilings> ceilings() override { return make_ceilings(kernels_, pool_); }

  std::unique_ptr<Weight> pack(const WeightSource& source) override {
    return std::make_unique<Panels>(source, kernels_, pool_);
  }

  Graph capture(const std::function<void()>&) override {
    abort_on_broken_invariant("queued", __FILE__, __LINE__);
  }

  int head_stride(Heads heads) const override { return round_up(heads.width, kSpan); }
  std::size_t attention_scratch_bytes(Heads, const AttentionSpace& space) const override {
    return sizeof(float) * pool_.size() * (kernels_.tile_heads + 1) *
           score_stride(space);  // one list of cells
  }
  std::size_t pick_scratch_bytes(int vocabulary) const override {
    return pool_.size() * PickScratch::bytes(vocabulary);
  }

  void run(const Rule& rule, int count) override { loop_over(rule, count); }
  void run_teams(const RowRule& rule, int count) override {
    pool_.split(count, [&](int begin, int end) { loop_over(rule, begin, end, SimdTeam{{}, kernels_}); });
  }

  void embed(const Weight& table, DeviceSpan<Row> rows, Matrix out) override {
    pool_.split(rows.size, [&](int begin, int end) {
      for (int row = begin; row < end; ++row)
        static_cast<const Panels&>(table).read_row(rows[row].token, out.row<float>(row));
    });
  }

  void rms_norm(Matrix in, Norm norm, Matrix out, RowMap rows) override {
    pool_.split(rows.steps(out), [&](int begin, int end) {
      for (int i = begin; i < end; ++i) {
        if (rows.target(i) < 0) continue;
        kernels_.rms_norm(in.row<float>(rows.source(i)), norm.scale, norm.shift, norm.epsilon, in.cols,
                          element(out, rows.target(i), 0), out.type == DType::kF32);
      }
    });
  }

  void grouped_matmul(Matrix in, const Weight& weight, RowGroups groups, Matrix out, Write write) override {
    products_.multiply(in, static_cast<const Panels&>(weight), groups, out, write);
  }

  void rotate_and_store(Matrix projected, const Rotary& rotary, KvLayer cache, const Batch& batch,
                        Matrix queries) override {
    const int rows = batch.rows.size;
    pool_.split(std::max(cache.heads.kv, 1) * rows, [&](int begin, int end) {
      for (int item = begin; item < end; ++item) {
        const int row = item % rows;
        if (batch.rows[row].run < 0) continue;
        cpu::rotate_and_store(projected.row<float>(row), rotary.rotations.row<float>(row), rotary, cache,
                              item / rows, batch.rows[row].cell, queries.row<float>(row));
      }
    });
  }

  void attend(Matrix queries, KvLayer cache, const Batch& batch, const AttentionSpace& space,
              Matrix out) override {
    const Heads heads = cache.heads;
    const int rows = batch.rows.size;
    const int tiles = ceil_div(heads.group(), kernels_.tile_heads);
    // Items go by KV head, then by row, so a thread's consecutive items find their keys in its cache.
    pool_.share(heads.kv * rows * tiles, [&](int item, int thread) {
      const int row = item / tiles % rows;
      const int kv_head = item / tiles / rows;
      if (batch.rows[row].run < 0) return;
      const auto edge = [&](int tile) { return kv_head * heads.group() + heads.group() * tile / tiles; };
      const int head = edge(item % tiles);
      kernels_.attend(
          {.queries = queries.row<float>(row) + head * heads.stride,
           .heads = edge(item % tiles + 1) - head,
           .width = heads.width,
           .stride = heads.stride,
           .keys = reinterpret_cast<const char*>(cache.keys(0, kv_head)),
           .in_bytes = heads.in_bytes,
           .tile_bytes = 2 * cache.tile_size(),
           .block_bytes = 2 * cache.block_size(),
           .blocks = batch.blocks[batch.runs[batch.rows[row].run].slot].data,
           .near_cells = batch.near_cells[row].data,
           .first_key = cache.first_key(batch.rows[row].window_end()),
           .position = batch.rows[row].position,
           .scores = static_cast<float*>(space.scratch) + thread * kernels_.tile_heads * score_stride(space),
           .score_stride = score_stride(space),
           .out = element(out, row, head * heads.width),
           .sinks = cache.sinks != nullptr ? cache.sinks + head : nullptr});
    });
  }

  void select_keys(const IndexJob& job) override {
    pool_.share(job.batch.rows.size, [&](int row, int) { select_keys_of(job, row); });
  }

  void attend_latent(const LatentJob& job) override {
    const int rows = job.batch.rows.size;
    const int tiles = ceil_div(job.heads(), kernels_.tile_heads);
    const int stride = score_stride({.max_length = job.max_length});
    pool_.share(rows * tiles, [&](int item, int thread) {
      const int row = item / tiles;
      const int head = item % tiles * kernels_.tile_heads;
      if (job.batch.rows[row].run < 0) return;
      int* cells = static_cast<int*>(job.scratch) + thread * (kernels_.tile_heads + 1) * stride;
      for (int i = 0; i < job.keys(row); ++i) cells[i] = job.cell(row, i);
      kernels_.attend_latent({.queries = job.queries.row<float>(head * rows + row),
                              .query_stride = std::int64_t{rows} * job.queries.stride,
                              .heads = std::min(kernels_.tile_heads, job.heads() - head),
                              .key_width = job.queries.cols,
                              .value_width = job.out.cols,
                              .scale = job.scale,
                              .sinks = job.sinks != nullptr ? job.sinks + head : nullptr,
                              .cache = &job.cells.data->bits,
                              .cell_width = job.cells.width,
                              .cells = cells,
                              .keys = job.keys(row),
                              .scores = reinterpret_cast<float*>(cells + stride),
                              .score_stride = stride,
                              .out = element(job.out, head * rows + row, 0),
                              .out_stride = std::int64_t{rows} * job.out.stride});
    });
  }

  void scan(const ScanJob& job) override {
    pool_.share(job.items(), [&](int item, int) { scan_item(job, item, kernels_.delta_step); });
  }

  void lookup(const LookupJob& job) override {
    pool_.share(job.turns.size, [&](int turn, int) {
      SoloTeam team;
      Matches matches;
      look_up(team, job, turn, matches);
    });
  }

  void guess(const GuessJob& job) override {
    pool_.share(job.batch.rows.size, [&](int row, int) {
      SimdTeam team{{}, kernels_};
      GuessList list;
      list.size = 0;
      guess_at(team, job, row, list);
    });
  }

  int grow(const GrowJob& job) override {
    SoloTeam team;
    Nursery nursery;
    int rows = 0;
    for (int turn = 0; turn < job.turns.size; ++turn) rows += grow_level(team, job, turn, rows, nursery);
    return rows;
  }

  void trim(const TrimJob& job) override {
    SoloTeam team;
    Grades grades;
    forerun::trim(team, job, grades);
  }

  void pick(const PickJob& job) override {
    pool_.share(job.batch.runs.size, [&](int run, int thread) {
      SimdTeam team{{}, kernels_};
      SampleRoom room;
      for (int node = job.batch.runs[run].logit_count > 0 ? 0 : -1; node >= 0;) {
        const Pick pick = pick_at(team, job, run, node, PickScratch(job, thread), room);
        job.picks[job.batch.runs[run].first_logit + node] = pick;
        node = job.trees[run].find_child(node, pick.token);
      }
    });
  }

  void score(const ScoreJob& job) override {
    pool_.share(job.batch.logit_rows.size, [&](int index, int) {
      SimdTeam team{{}, kernels_};
      score_row(team, job, index);
    });
  }

  void move_kv(KvCache cache, const Batch& batch, DeviceSpan<Outcome> outcomes) override {
    pool_.split(cache.layers, [&](int begin, int end) {
      for (int layer = begin; layer < end; ++layer) {
        for_each_cell_move(batch, outcomes,
                           [&](int from, int to) { copy_cell(cache.layer(layer), from, to); });
      }
    });
  }

  void run_op(const ops::Rule& rule) override {
    std::visit([this](const auto& step) { run_items_of(step); }, rule.step);
  }

 private:
  template <ops::ScansVocabulary Step>
  void run_items_of(const Step& step) {
    pool_.share(step.items(), [&](int item, int) {
      SimdTeam team{{}, kernels_};
      SampleRoom room;
      step(team, item, room);
    });
  }

  template <class Step>
  void run_items_of(const Step& step) {
    pool_.split(step.items(), [&](int begin, int end) {
      SoloTeam team;
      std::vector<int> scratch(ops::scratch_words_of(step));
      ops::run_items(team, step, begin, end, {scratch.data(), static_cast<int>(scratch.size())});
    });
  }

  // The odd line keeps the heads' scores out of each other's cache sets.
  static int score_stride(const AttentionSpace& space) { return round_up(space.max_length + kSpan, 32) + 16; }

  const Kernels& kernels_;
  ThreadPool pool_;
  BackendTraits traits_;
  Products products_{kernels_, pool_};
};

}  // namespace
}  // namespace forerun::cpu

std::unique_ptr<forerun::Backend> forerun::make_cpu_backend(int threads, const cpu::Kernels& kernels) {
  return std::make_unique<cpu::CpuBackend>(threads, kernels);
}
