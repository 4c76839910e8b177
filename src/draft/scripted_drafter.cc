#include "draft/scripted_drafter.h"

#include <algorithm>
#include <utility>

namespace forerun {

ScriptedDrafter::ScriptedDrafter(Backend& backend, const Options& options)
    : backend_(backend),
      options_(options),
      arena_(backend),
      scripts_(arena_.table<Token>(options.slots, options.max_length)) {}

void ScriptedDrafter::learn(std::vector<Token> prompt, const std::vector<Token>& output) {
  prompt.insert(prompt.end(), output.begin(), output.end());
  known_.push_back(std::move(prompt));
}

void ScriptedDrafter::admit(int slot, std::span<const Token> tokens) {
  const auto found = std::ranges::find_if(known_, [&](const std::vector<Token>& text) {
    return text.size() >= tokens.size() && std::equal(tokens.begin(), tokens.end(), text.begin());
  });
  std::vector<Token> script = found == known_.end() ? std::vector<Token>() : *found;
  script.resize(scripts_.width, -1);
  upload(backend_, scripts_[slot], script);
}

void ScriptedDrafter::propose(const Sequences& sequences, DeviceSpan<Turn> turns,
                              DeviceSpan<DraftTree> trees) {
  backend_.run(GrowFromScript{sequences, turns, trees, scripts_, options_.vocabulary, options_.acceptance,
                              options_.seed},
               turns.size);
}

}  // namespace forerun
