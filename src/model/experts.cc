#include "model/experts.h"

#include <fmt/core.h>

#include <utility>

#include "model/weight_loader.h"

namespace forerun {

ExpertMemory::ExpertMemory(Arena& arena, DType activations, const ModelConfig& config, int max_rows)
    : logits(arena.matrix(DType::kF32, max_rows, config.experts.routing.experts)),
      choices(arena.table<Choice>(max_rows, config.experts.routing.chosen)),
      standings(arena.table<std::uint32_t>(max_rows, logits.cols)),
      counts(arena.span<std::uint32_t>(logits.cols)),
      starts(arena.span<int>(logits.cols + 1)),
      sources(arena.span<int>(max_rows * choices.width)),
      touched(arena.span<std::uint32_t>(1)),
      inputs(arena.matrix(activations, sources.size, config.hidden)),
      inner(arena.matrix(activations, sources.size, config.experts.inner)),
      results(arena.matrix(DType::kF32, sources.size, config.hidden)),
      shared_inner(arena.matrix(activations, max_rows, config.experts.shared_inner)) {}

Experts::Experts(WeightLoader& loader, const ModelConfig& config, const std::string& prefix)
    : routing_(config.experts.routing) {
  const ExpertConfig& own = config.experts;
  const int count = routing_.experts;
  const int hidden = config.hidden;
  routing_.scale *= config.gains.branches;
  const bool is_granite = own.has_granite_names;
  const std::string mlp = prefix + (is_granite ? "block_sparse_moe." : "mlp.");
  loader.defer(router_, loader.unrounded(mlp + (is_granite ? "router.layer" : "gate"), count, hidden));
  if (own.has_bias) bias_ = loader.vector(mlp + "gate.e_score_correction_bias", count);

  const std::string stacked = mlp + (is_granite ? "input_linear.weight" : "experts.gate_up_proj");
  if (is_granite || loader.has(stacked)) {
    loader.defer(gate_up_, gated(loader.stack(stacked, count, 2 * own.inner, hidden)));
    loader.defer(down_, loader.stack(mlp + (is_granite ? "output_linear.weight" : "experts.down_proj"), count,
                                     hidden, own.inner));
  } else {
    std::vector<WeightLoader::Part> ups;
    std::vector<WeightLoader::Part> downs;
    for (int expert = 0; expert < count; ++expert) {
      const std::string name = fmt::format("{}experts.{}.", mlp, expert);
      ups.insert(ups.end(), {{name + "gate_proj", own.inner}, {name + "up_proj", own.inner}});
      downs.push_back({name + "down_proj", hidden});
    }
    loader.defer(gate_up_, gated(in_groups(loader.linear(ups, {hidden}), count)));
    loader.defer(down_, in_groups(loader.linear(downs, {own.inner}), count));
  }
  if (own.shared_inner > 0)
    loader.mlp(mlp + "shared_experts.", own.shared_inner, shared_gate_up_, shared_down_);
}

void Experts::run(Backend& ops, Matrix normed, Matrix stream, DeviceSpan<Row> rows,
                  const ExpertMemory& memory) const {
  const int places = rows.size * routing_.chosen;
  const DeviceSpan<int> sources = memory.sources.first(places);
  const Matrix logits = memory.logits.first(rows.size);
  const Matrix inputs = memory.inputs.first(places);
  const Matrix inner = memory.inner.first(places);
  ops.matmul(normed, *router_, logits, Write::kStore);
  ops.route({{routing_, bias_, rows, logits, memory.choices, memory.standings},
             {memory.choices, memory.counts, memory.starts, sources, memory.touched},
             {normed, sources, inputs}});
  ops.grouped_matmul(inputs, *gate_up_, {memory.starts, true}, inner, Write::kStore);
  ops.grouped_matmul(inner, *down_, {memory.starts}, memory.results.first(places), Write::kStore);
  ops.run_teams(MixExperts{memory.choices, memory.results, stream}, Piece::count(stream));
  if (!shared_down_) return;
  ops.matmul(normed, *shared_gate_up_, memory.shared_inner.first(rows.size), Write::kStore);
  ops.matmul(memory.shared_inner.first(rows.size), *shared_down_, stream, Write::kAdd);
}

std::size_t Experts::pass_bytes() const {
  return router_->bytes + expert_bytes() * routing_.chosen +
         (shared_down_ ? shared_gate_up_->bytes + shared_down_->bytes : 0);
}

}  // namespace forerun
