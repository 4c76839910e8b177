#pragma once

#include <cmath>

#include "step/guesses.h"
#include "step/team.h"

// The steps around the experts' two products. The counts stay on the device.
namespace forerun {

constexpr int kMaxExpertGroups = 64;

struct Routing {
  int experts = 0;
  int chosen = 0;
  bool is_sigmoid = false;  // else a softmax over all experts
  bool normalizes = false;  // the chosen weights add up to 1, before the scale
  float scale = 1;
  // A row chooses only within the best groups of consecutive experts. A group scores the sum of its best.
  int groups = 1;
  int kept_groups = 1;
  int group_best = 1;
};

// How many experts so many rows touch, if they choose evenly.
inline double touched_experts(double experts, double chosen, double rows) {
  return experts > 0 ? experts * (1 - std::pow(1 - chosen / experts, rows)) : 0;
}

struct Choice {
  int expert;  // -1 for a padding row
  float weight;
  int place;  // among the rows of all experts
};

// For each row. Ties go to the lower expert.
struct ChooseExperts {
  Routing routing;
  const float* bias;  // steers the choice and not the weights; may be null
  DeviceSpan<Row> rows;
  Matrix logits;
  DeviceTable<Choice> choices;

  template <class Team>
  HOST_DEVICE void operator()(Team& team, int row) const {
    const DeviceSpan<Choice> own = choices[row];
    if (rows[row].run < 0) {
      for (int i = team.rank(); i < own.size; i += team.size()) own[i].expert = -1;
      return;
    }
    float* scores = logits.row<float>(row);
    const float top =
        value_of(next_best(team, routing.experts, kAny, [&](int i) { return contender(scores[i], i); }));
    for (int i = team.rank(); i < routing.experts; i += team.size())
      scores[i] = routing.is_sigmoid ? sigmoid(scores[i]) : expf(scores[i] - top);
    team.sync();

    const std::uint64_t groups = best_groups(team, scores);
    const auto is_kept = [&](int expert) {
      return (groups >> expert / (routing.experts / routing.groups) & 1) != 0;
    };
    std::uint64_t last = 0;
    float total = 0;
    for (int i = 0; i < own.size; ++i) {
      last = next_best(team, routing.experts, last - 1,
                       [&](int expert) { return is_kept(expert) ? rank_of(scores, expert) : 0; });
      total += scores[token_of(last)];
      if (team.rank() == 0) own[i].expert = token_of(last);
    }
    if (team.rank() != 0) return;
    if (!routing.normalizes) total = routing.is_sigmoid ? 1 : 0;
    for (int i = 0; i < routing.experts && !routing.normalizes && !routing.is_sigmoid; ++i)
      total += scores[i];
    for (int i = 0; i < own.size; ++i)
      own[i].weight = scores[own[i].expert] / (total + 1e-20F) * routing.scale;
  }

 private:
  static constexpr std::uint64_t kAny = ~std::uint64_t{0};

  // The largest key up to `most`. One less than 0 is kAny.
  template <class Team, class Key>
  HOST_DEVICE static std::uint64_t next_best(Team& team, int count, std::uint64_t most, Key key_of) {
    std::uint64_t best = 0;
    for (int i = team.rank(); i < count; i += team.size()) {
      if (const std::uint64_t key = key_of(i); key <= most) best = greater(best, key);
    }
    return team.max(best);
  }

  HOST_DEVICE std::uint64_t rank_of(const float* scores, int expert) const {
    return contender(bias != nullptr ? scores[expert] + bias[expert] : scores[expert], expert);
  }

  // A bit for each.
  template <class Team>
  HOST_DEVICE std::uint64_t best_groups(Team& team, const float* scores) const {
    if (routing.kept_groups == routing.groups) return kAny;
    const int size = routing.experts / routing.groups;
    const auto key_of = [&](int group) {
      std::uint64_t first = 0;
      std::uint64_t second = 0;
      for (int expert = group * size; expert < (group + 1) * size; ++expert) {
        second = greater(second, lesser(first, rank_of(scores, expert)));
        first = greater(first, rank_of(scores, expert));
      }
      return contender(routing.group_best == 1 ? value_of(first) : value_of(first) + value_of(second), group);
    };
    std::uint64_t kept = 0;
    std::uint64_t last = 0;
    for (int i = 0; i < routing.kept_groups; ++i) {
      last = next_best(team, routing.groups, last - 1, key_of);
      kept |= std::uint64_t{1} << token_of(last);
    }
    return kept;
  }
};

// For all choices at once: sorts them by expert. Their order within one may vary, which changes no row's
// bits.
struct GroupByExpert {
  DeviceTable<Choice> choices;
  DeviceSpan<std::uint32_t> counts;   // scratch, by expert
  DeviceSpan<int> starts;             // gets each expert's first place, and the end of the last
  DeviceSpan<int> sources;            // gets the row of each place, and -1 after the last
  DeviceSpan<std::uint32_t> touched;  // one counter, of the experts that have had rows

  template <class Team>
  HOST_DEVICE void operator()(Team& team, int count) const {
    for (int expert = team.rank(); expert < counts.size; expert += team.size()) counts[expert] = 0;
    team.sync();
    for (int i = team.rank(); i < count; i += team.size()) {
      Choice& choice = choices.data[i];
      if (choice.expert >= 0) choice.place = static_cast<int>(team.add(&counts[choice.expert], 1U));
      sources[i] = -1;
    }
    team.sync();
    const Share share(team, counts.size);
    std::uint64_t own = 0;
    for (int expert = share.first; expert < share.end; ++expert) {
      own += counts[expert];
      if (counts[expert] > 0) team.add(touched.data, 1U);
    }
    std::uint64_t total = 0;
    std::uint64_t start = team.sum_before(own, total);
    for (int expert = share.first; expert < share.end; start += counts[expert++])
      starts[expert] = static_cast<int>(start);
    if (team.rank() == 0) starts[counts.size] = static_cast<int>(total);
    team.sync();
    for (int i = team.rank(); i < count; i += team.size()) {
      Choice& choice = choices.data[i];
      if (choice.expert < 0) continue;
      choice.place += starts[choice.expert];
      sources[choice.place] = i / choices.width;
    }
  }
};

// For each row: adds its experts' results to `out`, in the order of the routing.
struct MixExperts {
  DeviceTable<Choice> choices;
  Matrix results;
  Matrix out;

  template <class Team>
  HOST_DEVICE void operator()(Team& team, int row) const {
    const DeviceSpan<Choice> own = choices[row];
    for (int col = team.rank(); col < out.cols && own[0].expert >= 0; col += team.size()) {
      float sum = out.row<float>(row)[col];
      for (int i = 0; i < own.size; ++i) sum += own[i].weight * results.row<float>(own[i].place)[col];
      out.row<float>(row)[col] = sum;
    }
  }
};

}  // namespace forerun
