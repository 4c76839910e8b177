#include "runtime/replicas.h"

#include <algorithm>
#include <deque>

#include "runtime/wire.h"

namespace forerun {
namespace {

// Writes or reads the fields that ModelRunner needs. The admitted requests follow the plan on the wire.
void pass_plan(auto& wire, auto& plan) {
  auto& moves = plan.transfers;
  wire(moves.evicted, moves.cooled, moves.ticket, moves.awaited, moves.restored, moves.reserved);
  wire(plan.saves, plan.admissions, plan.grants, plan.window_grants, plan.seqs, plan.admission_ids,
       plan.max_rows, plan.max_logit_rows, plan.has_prefill, plan.has_short_contexts, plan.has_masks,
       plan.has_scores, plan.trees, plan.draft_rows, plan.control, plan.row_prices, plan.lag,
       plan.images.tiles, plan.images.pixels, plan.images.targets, plan.images.slice, plan.images.runs,
       plan.images.sources);
}

void pass_request(auto& wire, auto& request) {
  wire(request.tokens, request.prompt_length, request.max_length, request.sampling, request.biases,
       request.tree, request.stop_tokens, request.prediction, request.images.tiles);
}

void write_plan(WireWriter& wire, const StepPlan& plan) {
  pass_plan(wire, plan);
  for (const Admission& admission : plan.admissions) pass_request(wire, *admission.request);
}

// The plan's admissions point into `requests`.
void read_plan(WireReader& wire, StepPlan& plan, std::deque<TokenizedRequest>& requests) {
  pass_plan(wire, plan);
  for (Admission& admission : plan.admissions) {
    pass_request(wire, requests.emplace_back());
    admission.request = &requests.back();
  }
}

}  // namespace

Replicas::Replicas(const Model& model, const Limits& limits, const std::vector<Token>& eos_tokens,
                   Drafter* drafter, const KvFolder* folder)
    : ranks_(model.ranks()),
      world_(model.stages() > 1  ? &model.pipeline()->world()
             : ranks_ != nullptr ? &ranks_->world()
                                 : nullptr),
      has_stages_(model.stages() > 1),
      runner_(model, limits, eos_tokens, drafter, folder) {}

Replicas::~Replicas() {
  for (int replica = 0; replica < size() && world_ != nullptr && world_->rank() == 0; ++replica)
    send_to_replica(replica, WireWriter()(Command::kStop).bytes());
}

void Replicas::send_to_replica(int replica, const std::string& message) const {
  for (int rank = std::max(first_rank_of(replica), 1); rank < first_rank_of(replica + 1); ++rank)
    world_->send(rank, message);
}

void Replicas::start(std::span<const StepPlan> plans, const PruneTrees& prune) {
  if (world_ == nullptr) return runner_.start(plans[0], prune);
  for (int replica = 0; replica < size(); ++replica) {
    WireWriter wire;
    write_plan(wire(Command::kStart, ranks_ != nullptr ? ranks_->forced : std::nullopt), plans[replica]);
    send_to_replica(replica, wire.bytes());
  }
  runner_.start(plans[0]);
}

void Replicas::run_between_rounds(int replica, const StepPlan& plan) {
  if (world_ != nullptr) {
    WireWriter wire;
    write_plan(wire(Command::kBetweenRounds), plan);
    send_to_replica(replica, wire.bytes());
  }
  if (replica == 0) runner_.run_between_rounds(plan);
}

void Replicas::advance() {
  send_to_replica(0, WireWriter()(Command::kAdvance).bytes());
  runner_.advance();
}

Layout Replicas::layout(int replica) {
  if (replica == 0) return runner_.layout();
  world_->send(first_rank_of(replica), WireWriter()(Command::kLayout).bytes());
  WireReader(world_->receive(first_rank_of(replica)))(runs_, trees_);
  return {runs_, trees_};
}

void Replicas::mask(int replica, const SequenceRows& run, std::span<const std::uint32_t> masks) {
  if (world_ != nullptr) send_to_replica(replica, WireWriter()(Command::kMask, run, masks).bytes());
  if (replica == 0) runner_.mask(run, masks);
}

void Replicas::finish(std::span<const StepPlan> plans) {
  for (int replica = 0; replica < size() && world_ != nullptr; ++replica) {
    if (plans[replica].has_masks || has_stages_)
      send_to_replica(replica, WireWriter()(Command::kFinish).bytes());
  }
  runner_.finish();
}

RoundResult Replicas::collect(int replica) {
  if (world_ != nullptr) send_to_replica(replica, WireWriter()(Command::kCollect).bytes());
  if (replica == 0) return runner_.collect();
  RoundTime time;
  WireReader(world_->receive(first_rank_of(replica)))(outcomes_, trees_, time, scores_);
  return {outcomes_, trees_, time, scores_};
}

void Replicas::follow() {
  Peers& world = *world_;
  const bool reports = world.rank() % first_rank_of(1) == 0;
  for (Command command{}; command != Command::kStop;) {
    WireReader wire(world.receive(0));
    wire(command);
    std::deque<TokenizedRequest> requests;
    StepPlan plan;
    if (command == Command::kStart) {
      std::optional<Exchange> forced;
      wire(forced);
      if (ranks_ != nullptr) ranks_->forced = forced;
      read_plan(wire, plan, requests);
      runner_.start(plan);
      if (!plan.has_masks && !has_stages_) runner_.finish();
    } else if (command == Command::kAdvance) {
      runner_.advance();
    } else if (command == Command::kBetweenRounds) {
      read_plan(wire, plan, requests);
      runner_.run_between_rounds(plan);
    } else if (command == Command::kLayout) {
      const auto [runs, trees] = runner_.layout();
      world.send(0, WireWriter()(runs, trees).bytes());
    } else if (command == Command::kMask) {
      SequenceRows run{};
      std::vector<std::uint32_t> masks;
      wire(run, masks);
      runner_.mask(run, masks);
    } else if (command == Command::kFinish) {
      runner_.finish();
    } else if (command == Command::kCollect) {
      const auto [outcomes, trees, time, scores] = runner_.collect();
      if (reports) world.send(0, WireWriter()(outcomes, trees, time, scores).bytes());
    }
  }
}

}  // namespace forerun
