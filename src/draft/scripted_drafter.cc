#include "draft/scripted_drafter.h"

#include <algorithm>
#include <utility>

namespace forerun {

ScriptedDrafter::ScriptedDrafter(Backend& backend, const Options& options)
    : backend_(backend),
      options_(options),
      arena_(backend),
      scripts_(arena_.table<Token>(options.slots, options.max_length)) {}

void ScriptedDrafter::learn(std::vector<Token> prompt, std::uint64_t seed, const std::vector<Token>& output) {
  prompt.insert(prompt.end(), output.begin(), output.end());
  known_.emplace(seed, std::move(prompt));
}

void ScriptedDrafter::admit(int slot, std::span<const Token> tokens, const Sampling& sampling,
                            const TreeShape&) {
  const auto [first, last] = known_.equal_range(sampling.seed);
  const auto found = std::find_if(first, last, [&](const auto& known) {
    return std::ranges::mismatch(tokens, known.second).in1 == tokens.end();
  });
  std::vector<Token> script = found == last ? std::vector<Token>() : found->second;
  script.resize(scripts_.width, -1);
  upload(backend_, scripts_[slot], script);
}

DraftWork ScriptedDrafter::propose(const Proposal& proposal) {
  backend_.enqueue(ScriptedDraftOp{proposal.sequences, proposal.seqs, proposal.trees, scripts_,
                                   options_.vocabulary, options_.acceptance, options_.seed});
  return {};
}

}  // namespace forerun
