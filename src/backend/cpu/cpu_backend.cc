#include "backend/cpu/cpu_backend.h"

#include <fstream>
#include <string>

#include "backend/cpu/attention_runner.h"
#include "backend/cpu/cpu_ceilings.h"
#include "backend/cpu/element.h"
#include "backend/cpu/kv_tiles.h"
#include "backend/cpu/matmul_runner.h"
#include "backend/host_backend.h"
#include "backend/host_delta_net.h"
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
                .queries = kernels.bf16_queries ? DType::kBf16 : DType::kF32,
                .round_mode = RoundMode::kImmediate,
                .host_visible_memory = true,
                .cheap_rows = kernels.cheap_rows,
                .prefill_chunk = 128,
                .max_batch = 32,
                .drafters = Precision::kInt8} {}

  const BackendTraits& traits() const override { return traits_; }
  std::unique_ptr<Ceilings> ceilings() override { return make_ceilings(kernels_, pool_); }

  std::size_t packed_bytes(const WeightSource& source) const override { return Panels::bytes_for(source); }
  std::unique_ptr<Weight> pack(const WeightSource& source) override {
    return std::make_unique<Panels>(source, kernels_, pool_);
  }

  Graph capture(const std::function<void()>&) override {
    abort_on_broken_invariant("runs_ahead()", __FILE__, __LINE__);
  }

  int head_stride(Heads heads) const override { return round_up(heads.head_dim, kSpan); }
  std::size_t attention_scratch_bytes(Heads heads, const AttentionSpace& space) const override {
    if (heads.queries > 0) return attention_.scratch_bytes(heads);
    // For MLA, each thread has the scores of a tile of heads, and a list of cells.
    return sizeof(float) * pool_.size() * (kernels_.tile_heads + 1) * score_stride(space.max_length);
  }
  std::size_t sample_scratch_bytes(int vocabulary) const override {
    return pool_.size() * SampleScratch::bytes(vocabulary);
  }

  void enqueue(const Op& op) override {
    std::visit([this](const auto& own) { run(own); }, op);
  }

 private:
  template <PortableOp T>
  void run(const T& op) {
    if constexpr (PerThreadOp<T>) {
      run_items(op, 0, op.items(), team_);  // too little work to wake other threads for
    } else if constexpr (interop::ScansVocabulary<T>) {
      pool_.for_each(op.items(), [&](int item, int) { run_items(op, item, item + 1, team_); });
    } else {
      pool_.split(op.items(), [&](int begin, int end) { run_items(op, begin, end, team_); });
    }
  }

  void run(const EmbedOp& op) {
    pool_.split(op.rows.size, [&](int begin, int end) {
      for (int row = begin; row < end; ++row)
        static_cast<const Panels&>(op.table).read_row(op.rows[row].token, op.out.row<float>(row));
    });
  }

  void run(const RmsNormOp& op) {
    pool_.split(op.rows.steps(op.out), [&](int begin, int end) {
      for (int i = begin; i < end; ++i) {
        if (op.rows.target(i) < 0) continue;
        kernels_.rms_norm(op.in.row<float>(op.rows.source(i)), op.norm.scale, op.norm.shift, op.norm.epsilon,
                          op.in.cols, element(op.out, op.rows.target(i), 0), op.out.type == DType::kF32);
      }
    });
  }

  void run(const LayerNormOp& op) {
    pool_.split(op.values.rows, [&](int begin, int end) {
      for (int row = begin; row < end; ++row)
        kernels_.layer_norm(op.values.row<float>(row), op.norm.scale, op.norm.shift, op.norm.epsilon,
                            op.values.cols, element(op.out, row, 0), op.out.type == DType::kF32);
    });
  }

  // An encoder's GELU has kernels, since erff() and expf() are not vectorised.
  void run(const ActivationOp& op) {
    const auto kernel = op.function == ActivationOp::Function::kGelu       ? kernels_.gelu
                        : op.function == ActivationOp::Function::kTanhGelu ? kernels_.tanh_gelu
                                                                           : nullptr;
    if (kernel == nullptr || op.gain != 1 || op.out.type != traits().activations)
      return run<ActivationOp>(op);
    pool_.split(op.out.rows, [&](int begin, int end) {
      for (int row = begin; row < end; ++row)
        kernel(op.in.row<float>(row), op.out.cols, element(op.out, row, 0));
    });
  }

  // The norm kernel copies when it has no scale.
  void run(const CopyRowsOp& op) { run(RmsNormOp{op.in, {}, op.out, op.rows}); }

  void run(const NormedMatmulOp& op) {
    run(op.norm);
    run(op.matmul);
  }

  void run(const RoutedMatmulOp& op) {
    run(op.route);
    run(op.matmul);
  }

  void run(const MoeRouteOp& op) {
    run(op.router);
    run(op.sort);
    run(op.permute);
  }

  void run(const MatmulOp& op) { matmuls_.multiply(op); }

  void run(const RopeAndStoreKvOp& op) {
    pool_.split(op.batch.rows.size * std::max(op.cache.heads.kv, 1),
                [&](int begin, int end) { rope_and_store_kv(op, kernels_, begin, end); });
  }

  void run(const AttentionOp& op) { attention_.attend(op); }

  void run(const IndexerTopKOp& op) {
    pool_.for_each(op.batch.rows.size, [&](int row, int) { indexer_top_k_at(op, row); });
  }

  void run(const MlaAttentionOp& op) {
    const int rows = op.batch.rows.size;
    const int tiles = ceil_div(op.heads(), kernels_.tile_heads);
    const int stride = score_stride(op.max_length);
    pool_.for_each(rows * tiles, [&](int item, int thread) {
      const int row = item / tiles;
      const int head = item % tiles * kernels_.tile_heads;
      if (op.batch.rows[row].run < 0) return;
      int* cells = static_cast<int*>(op.scratch) + thread * (kernels_.tile_heads + 1) * stride;
      const MlaKeys keys(op, row);
      for (int i = 0; i < keys.count; ++i) cells[i] = keys.cell(i);
      kernels_.mla_attention({.queries = op.queries.row<float>(head * rows + row),
                              .query_stride = std::int64_t{rows} * op.queries.stride,
                              .heads = std::min(kernels_.tile_heads, op.heads() - head),
                              .key_width = op.queries.cols,
                              .value_width = op.out.cols,
                              .scale = op.scale,
                              .sinks = op.sinks != nullptr ? op.sinks + head : nullptr,
                              .cache = &op.cells.data->bits,
                              .cell_width = op.cells.width,
                              .cells = cells,
                              .keys = keys.count,
                              .scores = reinterpret_cast<float*>(cells + stride),
                              .score_stride = stride,
                              .out = element(op.out, head * rows + row, 0),
                              .out_stride = std::int64_t{rows} * op.out.stride,
                              .log_sums = op.log_sums != nullptr ? op.log_sums + head * rows + row : nullptr,
                              .log_sum_stride = rows});
    });
  }

  void run(const CausalConvOp& op) {
    pool_.split(op.pass.batch.rows.size * op.heads(),
                [&](int begin, int end) { convolve_heads(op, begin, end, kernels_.convolve); });
  }

  void run(const DeltaRuleOp& op) {
    pool_.for_each(op.sequences() * op.pass.cache.shape.value_heads,
                   [&](int item, int) { run_delta_rule(op, item, kernels_.delta_chunk); });
  }

  void run(const FinishDeltaRuleOp& op) {
    run(op.save);
    run(op.norm);
  }

  void run(const LookupOp& op) {
    pool_.for_each(op.seqs.size, [&](int seq, int) {
      Matches matches;
      look_up(team_, op, seq, matches);
    });
  }

  void run(const DraftTopKOp& op) {
    pool_.for_each(op.batch.rows.size, [&](int row, int) {
      DraftList list;
      list.size = 0;
      draft_top_k_at(team_, op, row, list);
    });
  }

  void run(const ExpandTreeOp& op) {
    ExpandScratch scratch;
    int rows = 0;
    for (int seq = 0; seq < op.seqs.size; ++seq) rows += expand_level(team_, op, seq, rows, scratch);
    op.next_rows[0] = rows;
  }

  void run(const TrimTreesOp& op) {
    ScoreHistogram histogram{};
    trim_to_budget(team_, op, histogram);
  }

  void run(const SampleOp& op) {
    pool_.for_each(op.batch.runs.size, [&](int run, int thread) {
      SampleWorkspace work;
      for (int node = op.batch.runs[run].logit_count > 0 ? 0 : -1; node >= 0;) {
        const SampledToken sampled = sample_at(team_, op, run, node, SampleScratch(op, thread), work);
        op.samples[op.batch.runs[run].first_logit + node] = sampled;
        node = op.trees[run].find_child(node, sampled.token);
      }
    });
  }

  void run(const LogprobsOp& op) {
    pool_.for_each(op.batch.logit_rows.size, [&](int index, int) { logprobs_at(team_, op, index); });
  }

  void run(const MoveKvOp& op) {
    pool_.split(op.cache.layers, [&](int begin, int end) {
      for (int layer = begin; layer < end; ++layer) {
        for_each_cell_move(op, [&](int from, int to) { copy_cell(op.cache.layer(layer), from, to); });
      }
    });
  }

  // The extra cache line keeps the heads' scores out of each other's cache sets.
  static int score_stride(int max_length) { return round_up(max_length + kSpan, 32) + 16; }

  const Kernels& kernels_;
  ThreadPool pool_;
  BackendTraits traits_;
  MatmulRunner matmuls_{kernels_, pool_};
  AttentionRunner attention_{kernels_, pool_};
  SimdTeam team_{{}, kernels_};  // stateless, so all threads share it
};

}  // namespace
}  // namespace forerun::cpu

std::unique_ptr<forerun::Backend> forerun::make_cpu_backend(int threads, const cpu::Kernels& kernels) {
  return std::make_unique<cpu::CpuBackend>(threads, kernels);
}
