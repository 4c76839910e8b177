#include "draft/function_drafter.h"

#include "base/fail.h"

namespace forerun {

FunctionDrafter::FunctionDrafter(const Model& target, DraftFunction function)
    : backend_(target.backend()),
      vocabulary_(target.info().vocabulary),
      function_(std::move(function)),
      seqs_(backend_),
      trees_(backend_),
      sequences_(backend_),
      text_(backend_) {}

DraftWork FunctionDrafter::propose(const Proposal& proposal) {
  const std::span seqs = seqs_.fetch(proposal.seqs);
  const std::span trees = trees_.fetch(proposal.trees.first(proposal.seqs.size));
  const std::span sequences = sequences_.fetch(proposal.sequences.slots);
  for (std::size_t i = 0; i < seqs.size() && !failure_; ++i) {
    if (!trees[i].can_grow(0)) continue;
    const int slot = seqs[i].slot;
    const std::span text = text_.fetch(proposal.sequences.tokens[slot].first(sequences[slot].length));
    try {
      grow(trees[i], function_(text, trees[i].max_size - 1));
    } catch (...) {
      failure_ = std::current_exception();
    }
  }
  backend_.upload(proposal.trees.data, trees.data(), trees.size_bytes());
  return {};
}

void FunctionDrafter::grow(DraftTree& tree, const Drafts& drafts) const {
  if (!drafts.parents.empty() && drafts.parents.size() != drafts.tokens.size())
    fail("the drafter gave {} tokens and {} parents; give one for each, or none for a chain",
         drafts.tokens.size(), drafts.parents.size());
  std::vector<int> nodes{0};  // the root, and then each draft's node, or -1 if it has no room
  for (int i = 0; i < std::ssize(drafts.tokens); ++i) {
    const Token token = drafts.tokens[i];
    const int parent = drafts.parents.empty() ? i - 1 : drafts.parents[i];
    if (token < 0 || token >= vocabulary_)
      fail("the drafter gave the token id {}, but the model's ids are 0 to {}", token, vocabulary_ - 1);
    if (parent < -1 || parent >= i)
      fail("the drafter's draft {} has the parent {}, but must follow an earlier one or -1", i, parent);
    const int above = nodes[parent + 1];
    const int existing = above < 0 ? -1 : tree.find_child(above, token);
    nodes.push_back(existing < 0 && above >= 0 && tree.can_grow(above) ? tree.add_child(above, token, 1)
                                                                       : existing);
  }
}

}  // namespace forerun
