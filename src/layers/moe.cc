#include "layers/moe.h"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "layers/weight_loader.h"

namespace forerun {

ExpertMemory::ExpertMemory(Arena& arena, DType activations, const ModelConfig& config, int max_rows,
                           const Ranks* ranks)
    : logits(arena.matrix(DType::kF32, max_rows, config.experts.routing.experts)),
      choices(arena.table<ExpertChoice>(max_rows, config.experts.routing.top_k)),
      standings(arena.table<std::uint32_t>(max_rows, logits.cols)),
      counts(arena.span<std::uint32_t>(config.experts.held().count)),
      starts(arena.span<int>(counts.size + 1)),
      touched(arena.span<std::uint32_t>(1)),
      shared_inner(arena.matrix(activations, max_rows, config.experts.shared_inner)),
      shared_gate(arena.matrix(DType::kF32, max_rows, config.experts.names.shared_gate.empty() ? 0 : 1)),
      most_served(max_rows) {
  if (ranks != nullptr) {
    exchange = {arena, activations, ranks->layout(), max_rows, config.hidden, choices.width};
    most_served = std::min(exchange.received.rows, 2 * max_rows);
    served_choices = arena.table<ExpertChoice>(most_served, choices.width);
  }
  sources = arena.span<int>(most_served * choices.width);
  inputs = arena.matrix(activations, sources.size, config.hidden);
  inner = arena.matrix(activations, sources.size, config.experts.inner);
  results = arena.matrix(DType::kF32, sources.size, config.hidden);
}

Experts::Experts(WeightLoader& loader, const ModelConfig& config, const std::string& prefix)
    : routing_(config.experts.routing), held_(config.experts.held()) {
  const ExpertConfig& own = config.experts;
  const int count = held_.count;
  const int hidden = config.hidden;
  routing_.scale *= config.gains.branches;
  const ExpertNames& names = own.names;
  loader.defer(router_,
               loader.unrounded({{prefix + names.router, held_.whole}}, hidden, own.has_linear_biases));
  if (own.has_bias) bias_ = loader.vector(prefix + names.router + ".e_score_correction_bias", held_.whole);
  if (!names.gains.empty()) gains_ = loader.vector(prefix + names.gains, held_.whole);

  const std::string all = prefix + names.experts;
  if (names.are_stacked || loader.has(all + names.gate_up)) {
    loader.defer(gate_up_,
                 gated(loader.stack(all + names.gate_up, count, 2 * own.inner, hidden, own.has_linear_biases),
                       config.gate));
    loader.defer(down_, loader.stack(all + names.down, count, hidden, own.inner, own.has_linear_biases));
  } else {
    if (count < held_.whole) loader.set_aside(all);
    std::vector<WeightLoader::Part> ups;
    std::vector<WeightLoader::Part> downs;
    for (int expert = 0; expert < count; ++expert) {
      const std::string name = fmt::format("{}{}.", all, held_.first + expert);
      ups.insert(ups.end(), {{name + "gate_proj", own.inner}, {name + "up_proj", own.inner}});
      downs.push_back({name + "down_proj", hidden});
    }
    loader.defer(gate_up_,
                 gated(in_groups(loader.linear(ups, {hidden}, own.has_linear_biases), count), config.gate));
    loader.defer(down_, in_groups(loader.linear(downs, {own.inner}, own.has_linear_biases), count));
  }
  if (own.shared_inner > 0)
    loader.mlp(prefix + names.shared, own.shared_inner, shared_gate_up_, shared_down_);
  if (!names.shared_gate.empty())
    loader.defer(shared_gate_, loader.unrounded({{prefix + names.shared_gate, 1}}, hidden));
}

RouterTopKOp Experts::score(Backend& ops, Matrix normed, DeviceSpan<Row> rows,
                            const ExpertMemory& memory) const {
  const Matrix logits = memory.logits.first(rows.size);
  ops.enqueue(MatmulOp{normed, *router_, logits});
  return {routing_, bias_, rows, logits, memory.choices, memory.standings};
}

void Experts::weigh(Backend& ops, int rows, const ExpertMemory& memory) const {
  if (gains_ != nullptr) ops.enqueue(ScaleRoutingWeightsOp{memory.choices, rows, gains_});
}

void Experts::multiply(Backend& ops, const MoeCombineOp& mix, const ExpertMemory& memory) const {
  const int places = mix.out.rows * routing_.top_k;
  const Matrix inner = memory.inner.first(places);
  ops.enqueue(MatmulOp{memory.inputs.first(places), *gate_up_, inner, Write::kStore, {memory.starts, true}});
  ops.enqueue(MatmulOp{inner, *down_, mix.results.first(places), Write::kStore, {memory.starts}});
  ops.enqueue(mix);
}

void Experts::run(Backend& ops, ExpertInputs inputs, Matrix stream, DeviceSpan<Row> rows,
                  const ExpertMemory& memory) const {
  const DeviceSpan<int> sources = memory.sources.first(rows.size * routing_.top_k);
  ops.enqueue(MoeRouteOp{score(ops, inputs.routed, rows, memory),
                         {memory.choices, memory.counts, memory.starts, sources, memory.touched},
                         {inputs.normed, sources, memory.inputs}});
  weigh(ops, rows.size, memory);
  multiply(ops, {memory.choices, memory.results, stream}, memory);
}

void Experts::serve(Backend& ops, Matrix in, ChoiceRows choices, Matrix out,
                    const ExpertMemory& memory) const {
  const DeviceTable<ExpertChoice> own = memory.served_choices;
  for (int first = 0; first < in.rows; first += memory.most_served) {
    const int rows = std::min(in.rows - first, memory.most_served);
    const DeviceSpan<int> sources = memory.sources.first(rows * routing_.top_k);
    ops.enqueue(KeepLocalExpertsOp{{choices[first], choices.row_bytes}, rows, held_.first, held_.count, own});
    ops.enqueue(SortByExpertOp{own, memory.counts, memory.starts, sources, memory.touched});
    ops.enqueue(MoePermuteOp{in.from(first), sources, memory.inputs});
    multiply(ops, {own, memory.results, out.from(first).first(rows), false}, memory);
  }
}

ExpertFormat Experts::format() const {
  return gate_up_->precision == Precision::kW8A8   ? ExpertFormat::kW8A8
         : gate_up_->precision == Precision::kInt4 ? ExpertFormat::kW4A8
                                                   : ExpertFormat::kOther;
}

void Experts::run_among(Ranks& ranks, Backend& ops, ExpertInputs inputs, Matrix stream, const Batch& batch,
                        const ExpertMemory& memory, const AllReduceScratch& sums) const {
  const auto choose = [&](int first, int count) {
    ops.enqueue(score(ops, inputs.routed.from(first).first(count), {batch.rows.data + first, count}, memory));
    weigh(ops, count, memory);
    return memory.choices;
  };
  const auto serve_own = [&](Matrix in, ChoiceRows choices, Matrix out) {
    serve(ops, in, choices, out, memory);
  };
  exchange_with_experts({ops,
                         ranks,
                         memory.exchange,
                         sums,
                         {routing_, format(), choose, serve_own},
                         inputs.normed,
                         stream,
                         batch.is_split});
}

void Experts::run_shared(Backend& ops, Matrix normed, const ExpertMemory& memory, Matrix out,
                         Write write) const {
  const Matrix inner = memory.shared_inner.first(normed.rows);
  ops.enqueue(MatmulOp{normed, *shared_gate_up_, inner});
  if (shared_gate_) {
    ops.enqueue(MatmulOp{normed, *shared_gate_, memory.shared_gate.first(normed.rows)});
    ops.enqueue(SigmoidGateOp{inner, memory.shared_gate, 0, 0});
  }
  ops.enqueue(MatmulOp{inner, *shared_down_, out, write});
}

std::size_t Experts::pass_bytes() const {
  return router_->bytes + expert_bytes() * routing_.top_k +
         bytes_of({&shared_gate_up_, &shared_down_, &shared_gate_});
}

}  // namespace forerun
