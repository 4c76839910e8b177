#include "draft/neural_drafter.h"

#include <algorithm>
#include <utility>

namespace forerun {

NeuralDrafter::NeuralDrafter(Backend& backend, Arena arena, const RoundSizes& sizes, bool with_lookup,
                             int lead)
    : backend_(backend),
      arena_(std::move(arena)),
      level_rows_(std::clamp(sizes.logit_rows, sizes.turns, sizes.turns * kNearKeys)),
      with_lookup_(with_lookup),
      lead_(lead),
      batch_(make_batch(arena_, sizes.turns, level_rows_)),
      sources_(arena_.span<int>(level_rows_)),
      shapes_(arena_.span<TreeShape>(sizes.slots)),
      growths_(arena_.span<Growth>(sizes.turns)),
      guesses_(arena_.table<Guess>(level_rows_, kMaxGuesses)) {}

void NeuralDrafter::admit(int slot, std::span<const Token>, const Sampling&, const TreeShape& shape) {
  backend_.upload(shapes_.data + slot, &shape, sizeof shape);
}

GuessJob NeuralDrafter::guess_job(const Sequences& sequences, const Batch& batch, Matrix logits,
                                  DeviceSpan<Token> tokens) const {
  return {sequences, batch, logits, tokens, guesses_, 2 - lead_};
}

DraftWork NeuralDrafter::propose(const Proposal& proposal) {
  const auto& [sequences, all_turns, trees, steering, bounds, caches] = proposal;
  if (with_lookup_) backend_.lookup({sequences, all_turns, trees, steering});
  const DeviceSpan<Turn> turns = all_turns.first(bounds.neural_turns);
  if (turns.size == 0) return {};

  const int width = std::min(bounds.width, level_rows_ / turns.size);
  Level level{part_of(batch_, sequences, turns.size, turns.size), sources_, 1,
              std::min(bounds.depth, max_depth(turns.size, width))};
  backend_.run(
      StartGrowth{sequences, turns, trees, growths_, lead_, bounds.shoot_chance, level.batch, sources_},
      turns.size);
  if (!backend_.traits().queued &&
      std::ranges::none_of(std::span(trees.data, turns.size), &DraftTree::consulted))
    return {};

  GrowJob job{.turns = turns,
              .trees = trees,
              .shapes = shapes_,
              .growths = growths_,
              .steering = steering,
              .guesses = guesses_,
              .lead = lead_,
              .shoots_are_free = shoots_are_free(),
              .shoot_chance = bounds.shoot_chance,
              .batch = part_of(batch_, sequences, turns.size, turns.size * width),
              .sources = sources_};
  DraftWork work{.turns = static_cast<double>(turns.size)};
  for (int rows = turns.size; rows > 0; ++level.depth) {
    level.batch.rows = batch_.rows.first(rows);
    job.mask_steps = guess({sequences, turns, trees, steering, bounds, caches}, level);
    job.depth = level.depth;
    job.width = level.depth < level.last_depth ? width : 0;
    work.levels += 1;
    work.rows += rows;
    rows = backend_.grow(job);
  }
  return work;
}

}  // namespace forerun
