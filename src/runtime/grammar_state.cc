#include "runtime/grammar_state.h"

#include <algorithm>
#include <array>

#include "base/stopwatch.h"
#include "runtime/engine_core.h"

namespace forerun {
namespace {

// Only ambiguous grammars reach these limits; ordinary ones take microseconds. A round over kTreeSeconds
// shrinks the request's trees, and fast rounds let them grow again. The request fails once its time over
// kRoundSeconds adds up to kMostOvertime.
constexpr double kTreeSeconds = 0.02;
constexpr double kRoundSeconds = 0.1;
constexpr double kMostOvertime = 1;

void visit_legal(Constraint& constraint, const DraftTree& tree, int node, const auto& visit) {
  visit(node);
  for (int child = node + 1; child < tree.size; ++child) {
    if (tree.parent[child] != node || !constraint.accept(tree.token[child])) continue;
    visit_legal(constraint, tree, child, visit);
    constraint.rollback();
  }
}

}  // namespace

// Runs and times `action`. If it throws, only this request fails, at the end of the round.
void GrammarState::run(const auto& action) {
  if (is_broken_) return;
  const auto start = thread_cpu_time();
  try {
    action();
  } catch (const std::exception&) {
    is_broken_ = true;
  }
  seconds_ += std::chrono::duration<double>(thread_cpu_time() - start).count();
}

void GrammarState::fill_masks(const DraftTree& tree, std::span<std::uint32_t> masks) {
  const std::size_t words = masks.size() / tree.size;
  const auto fill = [&](int node) { constraint_->fill_mask(masks.subspan(node * words, words)); };
  run([&] { visit_legal(*constraint_, tree, 0, fill); });
}

void GrammarState::prune(DraftTree& tree) {
  const DraftTree old = tree;
  std::array<bool, kMaxNodes> is_legal{};
  run([&] { visit_legal(*constraint_, old, 0, [&](int node) { is_legal[node] = true; }); });
  std::array<int, kMaxNodes> renamed{};
  tree.size = 1;
  for (int node = 1; node < old.size; ++node) {
    if (is_legal[node])
      renamed[node] =
          tree.add_child(renamed[old.parent[node]], old.token[node], old.score[node], old.confidence[node]);
  }
}

void GrammarState::follow(Progress& progress) {
  run([&] {
    for (std::size_t i = 0; i < progress.samples.size(); ++i) {
      if (constraint_->accept(progress.samples[i].token)) continue;
      progress.samples.resize(i + 1);
      progress.failure = "no token of the model can continue the grammar; check that some text satisfies it";
    }
    if (progress.finish == Finish::kLength && constraint_->is_closed()) progress.finish = Finish::kClosed;
  });
  if (is_broken_) {
    progress.samples.resize(1);  // the grammar checked none of them
    progress.failure = "the grammar takes too much time or memory; make it less ambiguous";
  }
  overtime_ = std::max(overtime_ + seconds_ - kRoundSeconds, 0.0);
  if (overtime_ > kMostOvertime && progress.finish == Finish::kNone)
    progress.failure = "the grammar is so slow that it holds up other requests; make it less ambiguous";
  if (seconds_ > kTreeSeconds) max_nodes_ = std::min(max_nodes_, progress.drafts.proposed / 2 + 1);
  if (seconds_ < kTreeSeconds / 4) max_nodes_ = std::min(requested_nodes_, 2 * max_nodes_);
  seconds_ = 0;
}

}  // namespace forerun
