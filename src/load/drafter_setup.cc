#include "load/drafter_setup.h"

#include "base/fail.h"
#include "draft/lookup_drafter.h"
#include "draft/tree_choices.h"
#include "runtime/model_runner.h"

namespace forerun {

std::unique_ptr<Drafter> make_drafter(const Model& target, const DraftModel* neural, bool with_lookup,
                                      const Limits& limits) {
  if (limits.drafts.max_nodes == 1) return nullptr;
  if (neural == nullptr) return std::make_unique<LookupDrafter>(target.backend());
  return neural->start(Arena(target.backend()), sizes_of(limits), with_lookup);
}

TreeShape static_tree(const TreeChoices& choices, std::optional<int> deepest) {
  if (!choices.empty() && !deepest)
    fail(
        "a static tree needs a trained drafter or a model; name one with --draft and allow it "
        "--draft-tokens, or leave the tree out");
  const TreeShape shape = shape_from_choices(choices);
  if (deepest && shape.depth > *deepest)
    fail("the static tree is {} deep, but the drafter's block gives {} drafts; make it shallower",
         shape.depth, *deepest);
  return shape;
}

std::string drafter_name(const DraftModel* neural, bool with_lookup) {
  return neural == nullptr ? "lookup" : neural->name() + (with_lookup ? "+lookup" : "");
}

}  // namespace forerun
