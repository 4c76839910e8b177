#include "layers/moe.h"

#include <algorithm>

namespace forerun {
namespace {

Slice split_experts(const Builder& b, int experts) {
  const RankLayout& layout = b.options().layout;
  if (layout.ranks() % layout.ep != 0) {
    b.refuse_layout(fmt::format("--ep {} does not divide the {} ranks", layout.ep, layout.ranks()));
    return experts;
  }
  if (experts % layout.ep != 0)
    b.refuse_layout(fmt::format("--ep {} does not divide the model's {} experts", layout.ep, experts));
  if (!can_exchange(layout))
    b.refuse_layout(fmt::format("with --dp, an expert cannot be split, so --ep must be {}", layout.ranks()));
  return {experts * (b.options().rank / layout.expert_split()) / layout.ep, experts / layout.ep, experts};
}

Slice split_expert_width(const Builder& b, int width) {
  const int parts = std::max(b.options().layout.expert_split(), 1);
  if (width < parts)
    b.refuse_layout(fmt::format("the experts are too narrow to be split over {} ranks", parts));
  return split_evenly(width, b.options().rank % parts, parts);
}

bool may_group_shared(const BuildOptions& options, const MoeConfig& c) {
  return options.ranks == nullptr && c.shared_intermediate == c.expert.intermediate && !c.expert.bias &&
         c.names.expert_scales.empty();
}

std::vector<LinearPart> router_parts(const BuildOptions& options, const MoeConfig& c) {
  std::vector<LinearPart> parts{{c.names.router, c.routing.experts}};
  if (options.ranks == nullptr && !c.names.shared_gate.empty()) parts.push_back({c.names.shared_gate, 1});
  return parts;
}

// Whether joining the shared expert's rows to the routed experts' costs no memory. Another format would widen
// one of them, and a LoRA would take room for every expert.
bool can_join(const LinearRows& routed, const LinearRows& shared) {
  const bool routed_have_lora =
      std::ranges::any_of(routed.matrices, [](const MatrixSource& matrix) { return !matrix.lora.empty(); });
  return std::ranges::all_of(shared.matrices, [&](const MatrixSource& own) {
    return have_one_format(own, routed.matrices[0]) && (own.lora.empty() || routed_have_lora);
  });
}

}  // namespace

Moe::Buffers::Buffers(const ScratchAllocator& allocator, const MoeConfig& config, int experts, int width)
    : logits(allocator.f32(config.routing.experts + 1)),
      choices(allocator.arena.table<ExpertChoice>(
          logits.rows, config.routing.top_k + (may_group_shared(allocator.stack.options(), config) ? 1 : 0))),
      sort_keys(allocator.arena.table<std::uint32_t>(logits.rows, logits.cols)),
      counts(allocator.arena.span<std::uint32_t>(experts + 1)),
      starts(allocator.arena.span<int>(experts + 2)),
      touched(allocator.arena.span<std::uint32_t>(1)),
      max_served(logits.rows) {
  Arena& arena = allocator.arena;
  const DType type = allocator.stack.backend().traits().activations;
  const int hidden = config.expert.hidden;
  if (const Ranks* ranks = allocator.stack.options().ranks) {
    dispatch = {arena, type, ranks->layout(), logits.rows, hidden, choices.width};
    max_served = std::min(dispatch.received.rows, 2 * logits.rows);
    if (hidden != allocator.sizes.hidden)
      latent_sums.emplace(arena, logits.rows, hidden, ranks->layout().ranks());
    served_choices = arena.table<ExpertChoice>(max_served, choices.width);
  }
  sources = arena.span<int>(max_served * choices.width);
  inputs = arena.matrix(type, sources.size, hidden);
  if (!config.expert.gate) ungated = arena.matrix(DType::kF32, sources.size, width);
  intermediate = arena.matrix(type, sources.size, width);
  results = arena.matrix(DType::kF32, sources.size, hidden);
}

Moe::Moe(const Builder& b, const MoeConfig& c)
    : routing_(c.routing),
      experts_(split_experts(b, routing_.experts)),
      intermediate_(split_expert_width(b, c.expert.intermediate)),
      activation_(c.expert.activation),
      router_(b, router_parts(b.options(), c), c.router_inputs, {.bias = c.expert.bias, .stays_bf16 = true}),
      buffers_(b.scratch(fmt::format("moe {} {} {} {}", routing_.experts, routing_.top_k, intermediate_.count,
                                     c.shared_intermediate),
                         [this, c](const ScratchAllocator& a) {
                           return Buffers(a, c, experts_.count, intermediate_.count);
                         })) {
  b.add_moe(*this);
  LayerStats& stats = b.stats();
  stats.moe_layers += 1;
  stats.experts = routing_.experts;
  stats.top_k = routing_.top_k;
  const std::int64_t parameters =
      std::int64_t{c.expert.up_matrices() + 1} * c.expert.hidden * intermediate_.count;
  stats.expert_parameters += parameters;
  b.count_parameters(parameters * experts_.count);
  b.on_load([this, b, c](WeightLoader& loader) { load(loader, b, c); });
  MlpConfig shared = c.expert;
  shared.intermediate = c.shared_intermediate;
  if (shared.intermediate > 0)
    shared_ = std::make_unique<Mlp>((b / c.names.shared).skipped_if(groups_shared_), shared);
  if (c.names.shared_gate.empty() || b.options().ranks == nullptr) return;
  shared_gate_ =
      std::make_unique<Linear>(b, c.names.shared_gate, 1, c.expert.hidden, LinearOptions{.stays_bf16 = true});
  shared_gate_logit_ = b.f32("shared_gate", 1);
}

void Moe::load(WeightLoader& loader, const Builder& b, const MoeConfig& c) {
  const MoeNames& names = c.names;
  const MlpConfig& expert = c.expert;
  if (!names.router_bias.empty()) router_bias_ = loader.vector(b.name(names.router_bias), routing_.experts);
  if (!names.expert_scales.empty())
    expert_scales_ = loader.vector(b.name(names.expert_scales), routing_.experts);
  if (!names.hash_table.empty())
    routing_.experts_by_token = loader.upload(
        loader.tensors().indices(b.name(names.hash_table), {c.vocabulary, routing_.top_k}, routing_.experts));
  auto [gate_up, down] = read_routed(loader, b, c);
  if (may_group_shared(b.options(), c)) {
    const std::string prefix = (b / names.shared).name("");
    LinearRows shared_gate_up =
        read_parts(loader, prefix, expert.up_parts(intermediate_), expert.hidden, false);
    LinearRows shared_down =
        read_parts(loader, prefix, {{expert.names.down, expert.hidden}}, intermediate_, false);
    groups_shared_ = can_join(gate_up, shared_gate_up) && can_join(down, shared_down);
    if (groups_shared_) {
      routing_.shared = names.shared_gate.empty() ? SharedExpert::kPlain : SharedExpert::kGated;
      gate_up.append(std::move(shared_gate_up));
      down.append(std::move(shared_down));
    }
  }
  const int groups = experts_.count + (groups_shared_ ? 1 : 0);
  loader.pack_later(gate_up_, std::move(gate_up).fuse(loader, {.gate = expert.gate, .groups = groups}),
                    WeightKind::kExperts);
  loader.pack_later(down_, std::move(down).fuse(loader, {.groups = groups}), WeightKind::kExperts);
}

// Returns the rows of the gate and up projections, and those of the down projections.
std::pair<LinearRows, LinearRows> Moe::read_routed(WeightLoader& loader, const Builder& b,
                                                   const MoeConfig& c) const {
  const MoeNames& names = c.names;
  const MlpConfig& expert = c.expert;
  const std::string prefix = (b / names.experts).name("");
  if (names.always_stacked || loader.tensors().has(prefix + names.stacked_gate_up)) {
    return {read_stacked(loader, prefix + names.stacked_gate_up, expert.up_matrices(), intermediate_,
                         expert.hidden, expert.bias),
            read_stacked(loader, prefix + names.stacked_down, 1, expert.hidden, intermediate_, expert.bias)};
  }
  if (!experts_.is_whole()) loader.tensors().ignore(prefix);
  std::vector<LinearPart> gates_and_ups;
  std::vector<LinearPart> downs;
  for (int i = experts_.first; i < experts_.first + experts_.count; ++i) {
    std::ranges::move(expert.up_parts(intermediate_, fmt::format("{}.", i)),
                      std::back_inserter(gates_and_ups));
    downs.push_back({fmt::format("{}.{}", i, expert.names.down), expert.hidden});
  }
  return {read_parts(loader, prefix, gates_and_ups, expert.hidden, expert.bias),
          read_parts(loader, prefix, downs, intermediate_, expert.bias)};
}

// The tensor is [expert][half][output][input], where gate and up are the two halves of the first projection.
LinearRows Moe::read_stacked(WeightLoader& loader, const std::string& name, int halves, Slice outputs,
                             Slice inputs, bool has_bias) const {
  const int rows = experts_.count * halves * outputs.count;
  const RowOrder stored_row = [first = experts_.first * halves, outputs](int row) {
    return (first + row / outputs.count) * outputs.whole + outputs.first + row % outputs.count;
  };
  MatrixSource matrix = loader.matrix(name, halves * outputs.whole, inputs, experts_.whole);
  if (rows < matrix.rows) matrix = select_rows(std::move(matrix), rows, stored_row);
  LinearRows source{{std::move(matrix)}};
  if (!has_bias) return source;
  const std::vector<float> stored = loader.array(name + "_bias", {experts_.whole, halves * outputs.whole});
  for (int row = 0; row < rows; ++row) source.bias.push_back(inputs.first == 0 ? stored[stored_row(row)] : 0);
  return source;
}

ExpertFormat Moe::format() const {
  return gate_up_->precision == Precision::kW8A8   ? ExpertFormat::kW8A8
         : gate_up_->precision == Precision::kInt4 ? ExpertFormat::kW4A8
                                                   : ExpertFormat::kOther;
}

void Moe::operator()(const Forward& f, const LinearInput& in, Output out) const {
  FORERUN_CHECK(out.write == Write::kAdd);
  add_routed(f, in.values, in, out.to);
  if (!shared_ || groups_shared_) return;
  const Matrix activated = shared_->activate(f, in.values);
  if (shared_gate_) {
    f.enqueue(SigmoidGateOp{activated, (*shared_gate_)(f, in.values, f[shared_gate_logit_]), 0, 0});
  } else if (router_.cols() > routing_.experts) {
    f.enqueue(SigmoidGateOp{activated, f[buffers_].logits, routing_.experts, 0});
  }
  shared_->down(f, activated, out);
}

void Moe::add_routed(const Forward& f, Matrix in, const LinearInput& router_in, Matrix sum) const {
  const Buffers& buffers = f[buffers_];
  if (f.ranks() == nullptr) {
    const DeviceSpan<int> sources = buffers.sources.first(in.rows * routing_.choices());
    const MoeRouteOp route{run_router(f, router_in, f.batch.rows),
                           sort_by_expert(f, choices(f), sources),
                           {in, sources, buffers.inputs}};
    f.enqueue(RoutedMatmulOp{route, first_matmul(f, in.rows)});
    scale_weights(f, in.rows);
    return finish_experts(f, {choices(f), buffers.results, sum});
  }
  const Matrix routed = router_in.computed(f);
  const auto route = [&](int first, int count) {
    f.enqueue(run_router(f, routed.from(first).first(count), {f.batch.rows.data + first, count}));
    scale_weights(f, count);
    return buffers.choices;
  };
  const auto serve_rows = [&](Matrix rows, ChoiceRows choices, Matrix out) { serve(f, rows, choices, out); };
  const AllReduceScratch& sums = buffers.latent_sums ? *buffers.latent_sums : f.workspace.all_reduce;
  dispatch_and_combine({f.stack.backend(), *f.ranks(), buffers.dispatch, sums, routing_, format(), in, sum,
                        f.batch.is_split, route, serve_rows});
}

// Computes the router's logits, and returns the op that chooses from them.
RouterTopKOp Moe::run_router(const Forward& f, const LinearInput& in, DeviceSpan<Row> rows) const {
  const Buffers& buffers = f[buffers_];
  return {routing_,   router_bias_,     rows, router_(f, in, buffers.logits.columns(0, router_.cols())),
          choices(f), buffers.sort_keys};
}

SortByExpertOp Moe::sort_by_expert(const Forward& f, DeviceTable<ExpertChoice> chosen,
                                   DeviceSpan<int> sources) const {
  const Buffers& buffers = f[buffers_];
  return {chosen, buffers.counts.first(gate_up_->groups), buffers.starts, sources, buffers.touched};
}

void Moe::scale_weights(const Forward& f, int rows) const {
  if (expert_scales_ != nullptr) f.enqueue(ScaleRoutingWeightsOp{f[buffers_].choices, rows, expert_scales_});
}

MatmulOp Moe::first_matmul(const Forward& f, int tokens) const {
  const Buffers& buffers = f[buffers_];
  const int rows = tokens * routing_.choices();
  const Matrix up = gate_up_->gated ? buffers.intermediate : buffers.ungated;
  return {buffers.inputs.first(rows), *gate_up_, up.first(rows), Write::kStore, {buffers.starts, true}};
}

void Moe::finish_experts(const Forward& f, const MoeCombineOp& combine) const {
  const Buffers& buffers = f[buffers_];
  const int rows = combine.out.rows * routing_.choices();
  const Matrix intermediate = buffers.intermediate.first(rows);
  if (!gate_up_->gated) f.enqueue(ActivationOp{activation_, buffers.ungated.first(rows), intermediate});
  f.enqueue(MatmulOp{intermediate, *down_, combine.results.first(rows), Write::kStore, {buffers.starts}});
  f.enqueue(combine);
}

void Moe::serve(const Forward& f, Matrix in, ChoiceRows choices, Matrix out) const {
  const Buffers& buffers = f[buffers_];
  const DeviceTable<ExpertChoice> own = buffers.served_choices;
  for (int first = 0; first < in.rows; first += buffers.max_served) {
    const int rows = std::min(in.rows - first, buffers.max_served);
    const DeviceSpan<int> sources = buffers.sources.first(rows * routing_.top_k);
    f.enqueue(
        KeepLocalExpertsOp{{choices[first], choices.row_bytes}, rows, experts_.first, experts_.count, own});
    f.enqueue(sort_by_expert(f, own, sources));
    f.enqueue(MoePermuteOp{in.from(first), sources, buffers.inputs});
    f.enqueue(first_matmul(f, rows));
    finish_experts(f, {own, buffers.results, out.from(first).first(rows), false});
  }
}

}  // namespace forerun
