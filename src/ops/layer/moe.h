#pragma once

#include <cmath>

#include "ops/layer/dense.h"
#include "ops/row_math.h"
#include "ops/speculate/draft_top_k.h"
#include "ops/team.h"

// The ops of a mixture-of-experts (MoE) layer around its two grouped matmuls: the router's top-k, permute and
// combine. The experts' row counts stay on the device.
namespace forerun {

constexpr int kMaxExpertGroups = 64;

// Whether every row also chooses a shared expert, which is numbered after the routed ones. If it is gated,
// its weight is the sigmoid of one more logit, and otherwise 1.
enum class SharedExpert { kNone, kPlain, kGated };

// How a router's logits become scores. A softmax runs over all experts.
enum class Scoring { kSoftmax, kSigmoid, kSqrtSoftplus };

struct Routing {
  int experts = 0;
  int top_k = 0;
  Scoring scoring = Scoring::kSoftmax;
  bool normalizes = false;  // the top-k weights are renormalised to add up to 1, before the scale
  float scale = 1;
  // Group-limited routing: a row chooses only within the best `kept_groups` groups of consecutive experts. A
  // group's score is the sum of its `group_best` best experts' scores.
  int groups = 1;
  int kept_groups = 1;
  int group_best = 1;
  SharedExpert shared = SharedExpert::kNone;
  // Hash routing: [token][top_k] experts. If set, the scores only give the weights.
  DeviceSpan<int> experts_by_token;

  HOST_DEVICE int all_experts() const { return experts + (shared != SharedExpert::kNone ? 1 : 0); }
  HOST_DEVICE int choices() const { return top_k + (shared != SharedExpert::kNone ? 1 : 0); }  // of a row

  HOST_DEVICE bool is_hashed() const { return experts_by_token.size > 0; }
  // A drafter may see tokens from the padding of its target's vocabulary, which its table lacks.
  HOST_DEVICE int hashed_expert(Token token, int i) const {
    return experts_by_token[lesser(token, experts_by_token.size / top_k - 1) * top_k + i];
  }

  HOST_DEVICE float score_of(float logit, float top) const {
    if (scoring == Scoring::kSqrtSoftplus) return sqrtf(softplus(logit));
    return scoring == Scoring::kSigmoid ? sigmoid(logit) : expf(logit - top);
  }
  // `chosen` is the sum of the chosen experts' scores, and score_at(expert) gives any score.
  HOST_DEVICE float weight_of(float score, float chosen, auto score_at) const {
    const bool is_softmax = scoring == Scoring::kSoftmax;
    float total = normalizes ? chosen : is_softmax ? 0 : 1;
    for (int i = 0; i < experts && !normalizes && is_softmax; ++i) total += score_at(i);
    return score / (total + 1e-20F) * scale;
  }
  HOST_DEVICE float shared_weight(const float* logits) const {
    return shared == SharedExpert::kGated ? sigmoid(logits[experts]) : 1;
  }
};

// The expected number of distinct experts that `rows` rows choose, if routing is uniform.
inline double touched_experts(double experts, double top_k, double rows) {
  return experts > 0 ? experts * (1 - std::pow(1 - top_k / experts, rows)) : 0;
}

struct ExpertChoice {
  int expert;  // -1 for a padding row, or for an expert of another rank
  float weight;
  int place;  // its row in the experts' input, which is sorted by expert
};

// Chooses a row's top-k experts and their weights. Ties go to the lower expert. One item is a row.
struct RouterTopKOp {
  Routing routing;
  const float* bias;  // score correction, which affects the choice but not the weights; may be null
  DeviceSpan<Row> rows;
  Matrix logits;
  DeviceTable<ExpertChoice> choices;
  DeviceTable<std::uint32_t> sort_keys;  // scratch, by expert

  int items() const { return rows.size; }

  HOST_DEVICE void operator()(auto& team, int row) const {
    const DeviceSpan<ExpertChoice> own = choices[row];
    if (rows[row].run < 0) {
      for (int i = team.rank(); i < own.size; i += team.size()) own[i].expert = -1;
      return;
    }
    float* scores = logits.row<float>(row);
    std::uint32_t* keys = sort_keys[row].data;
    to_scores(team, scores);
    const std::uint64_t groups = best_groups(team, scores, keys);
    for (int i = team.rank(); i < routing.experts; i += team.size()) {
      const bool is_kept = groups == kAll || (groups >> i / (routing.experts / routing.groups) & 1) != 0;
      keys[i] = is_kept ? key_of(biased(scores, i)) : 0;
    }
    float total = 0;
    for (int i = 0; i < routing.top_k; ++i) {
      const int expert = routing.is_hashed() ? routing.hashed_expert(rows[row].token, i)
                                             : take_best(team, keys, routing.experts);
      total += scores[expert];
      if (i % team.size() == team.rank()) own[i].expert = expert;
    }
    for (int i = team.rank(); i < routing.top_k; i += team.size())
      own[i].weight =
          routing.weight_of(scores[own[i].expert], total, [&](int other) { return scores[other]; });
    if (team.rank() == 0 && own.size > routing.top_k)
      own[routing.top_k] = {routing.experts, routing.shared_weight(scores)};
  }

  // An integer that orders like the score. 0 is reserved for experts that are excluded or already taken.
  HOST_DEVICE static std::uint32_t key_of(float score) {
    return greater(static_cast<std::uint32_t>(argmax_key(score, 0) >> 32), 1U);
  }

 private:
  static constexpr std::uint64_t kAll = ~std::uint64_t{0};

  // Returns the argmax and zeroes its key. A thread touches only the keys that it wrote.
  HOST_DEVICE static int take_best(auto& team, std::uint32_t* keys, int count) {
    std::uint64_t best = 0;
    for (int i = team.rank(); i < count; i += team.size())
      best = greater(best, std::uint64_t{keys[i]} << 32 | ~static_cast<std::uint32_t>(i));
    const int winner = token_of(team.max(best));
    if (winner % team.size() == team.rank()) keys[winner] = 0;
    return winner;
  }

  HOST_DEVICE float biased(const float* scores, int expert) const {
    return bias != nullptr ? scores[expert] + bias[expert] : scores[expert];
  }

  // Turns logits into scores in place. A softmax is left unnormalised.
  HOST_DEVICE void to_scores(auto& team, float* values) const {
    float top = -INFINITY;
    for (int i = team.rank(); i < routing.experts; i += team.size()) top = fmaxf(top, values[i]);
    top = value_of(team.max(argmax_key(top, 0)));
    for (int i = team.rank(); i < routing.experts; i += team.size())
      values[i] = routing.score_of(values[i], top);
    team.sync();
  }

  // Returns a bit mask of the groups that are kept.
  HOST_DEVICE std::uint64_t best_groups(auto& team, const float* scores, std::uint32_t* keys) const {
    if (routing.kept_groups == routing.groups) return kAll;
    const int size = routing.experts / routing.groups;
    for (int group = team.rank(); group < routing.groups; group += team.size()) {
      float first = -INFINITY;
      float second = -INFINITY;
      for (int expert = group * size; expert < (group + 1) * size; ++expert) {
        second = fmaxf(second, fminf(first, biased(scores, expert)));
        first = fmaxf(first, biased(scores, expert));
      }
      keys[group] = key_of(routing.group_best == 1 ? first : first + second);
    }
    std::uint64_t kept = 0;
    for (int i = 0; i < routing.kept_groups; ++i)
      kept |= std::uint64_t{1} << take_best(team, keys, routing.groups);
    return kept;
  }
};

// Counting sort of all choices by expert. The order within an expert may vary, which changes no row's bits.
// There is one item.
struct SortByExpertOp {
  static constexpr bool kIsBookkeeping = true;

  DeviceTable<ExpertChoice> choices;
  DeviceSpan<std::uint32_t> counts;   // scratch, by expert
  DeviceSpan<int> starts;             // gets each expert's first place, and the end of the last
  DeviceSpan<int> sources;            // gets the row of each place, and -1 after the last
  DeviceSpan<std::uint32_t> touched;  // one counter, which accumulates the number of experts that got rows

  static int items() { return 1; }

  HOST_DEVICE void operator()(auto& team, int /*item*/) const {
    const int count = sources.size;
    for (int expert = team.rank(); expert < counts.size; expert += team.size()) counts[expert] = 0;
    team.sync();
    for (int i = team.rank(); i < count; i += team.size()) {
      ExpertChoice& choice = choices.data[i];
      if (choice.expert >= 0) choice.place = static_cast<int>(team.add(&counts[choice.expert], 1U));
      sources[i] = -1;
    }
    team.sync();
    const ThreadRange range(team, counts.size);
    std::uint64_t own = 0;
    for (int expert = range.first; expert < range.end; ++expert) {
      own += counts[expert];
      if (counts[expert] > 0) team.add(touched.data, 1U);
    }
    std::uint64_t total = 0;
    std::uint64_t start = team.sum_before(own, total);
    for (int expert = range.first; expert < range.end; start += counts[expert++])
      starts[expert] = static_cast<int>(start);
    if (team.rank() == 0) starts[counts.size] = static_cast<int>(total);
    team.sync();
    for (int i = team.rank(); i < count; i += team.size()) {
      ExpertChoice& choice = choices.data[i];
      if (choice.expert < 0) continue;
      choice.place += starts[choice.expert];
      sources[choice.place] = i / choices.width;
    }
  }
};

struct alignas(16) RowUnit {
  std::uint32_t words[4];

  HOST_DEVICE static int count_in(Matrix matrix) {
    return ceil_div<int>(matrix.cols * size_of(matrix.type), sizeof(RowUnit));
  }
  HOST_DEVICE static RowUnit* of(Matrix matrix, int row) {
    return static_cast<RowUnit*>(matrix.data) + row * (matrix.row_bytes() / sizeof(RowUnit));
  }
};

HOST_DEVICE void copy_row(auto& team, Matrix in, int from, Matrix out, int to) {
  for (int i = team.rank(); i < RowUnit::count_in(in); i += team.size())
    RowUnit::of(out, to)[i] = RowUnit::of(in, from)[i];
}

// Copies rows into the experts' input, sorted by expert. One item is a row of `out`.
struct MoePermuteOp {
  Matrix in;
  DeviceSpan<int> sources;
  Matrix out;

  int items() const { return sources.size; }

  HOST_DEVICE void operator()(auto& team, int place) const {
    if (sources[place] >= 0) copy_row(team, in, sources[place], out, place);
  }
};

// From the router's logits to the experts' input. It is one op so that a back end may fuse the three, and
// then need not fill sort.sources.
struct MoeRouteOp {
  RouterTopKOp router;
  SortByExpertOp sort;
  MoePermuteOp permute;
};

// Routing, and the experts' first matmul. It is one op so that a back end may fuse the two, with the same
// bits. A back end that does so need not write the permuted rows to matmul.in.
struct RoutedMatmulOp {
  MoeRouteOp route;
  MatmulOp matmul;
};

// Adds the experts' weighted results to their rows, in the router's order. One item is a Piece of `out`.
struct MoeCombineOp {
  DeviceTable<ExpertChoice> choices;
  Matrix results;
  Matrix out;
  bool adds = true;  // if false, `out` is overwritten

  int items() const { return Piece::count(out); }

  HOST_DEVICE void operator()(auto& team, int item) const {
    const auto [row, first, end] = Piece(out, item);
    const DeviceSpan<ExpertChoice> own = choices[row];
    for (int col = first + team.rank(); col < end && !adds; col += team.size()) out.row<float>(row)[col] = 0;
    for (int i = 0; i < own.size; ++i) {
      if (own[i].expert < 0) continue;
      const float weight = own[i].weight;
      const float* result = results.row<float>(own[i].place);
      for (int col = first + team.rank(); col < end; col += team.size())
        out.row<float>(row)[col] += weight * result[col];
    }
  }
};

}  // namespace forerun
