#include "load/importance.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "backend/downloader.h"
#include "backend/quantize.h"
#include "base/random.h"
#include "runtime/model_runner.h"
#include "runtime/tokenized_request.h"
#include "schedule/scheduler.h"

namespace forerun {
namespace {

// Several short prompts, because a prompt's first token has the largest activations of all.
constexpr int kPrompts = 4;
constexpr int kPromptLength = 64;

// The sums of a weight's squared inputs, for each of its groups.
struct Squares {
  std::vector<std::vector<float>> sums;
  std::vector<int> rows;

  // An expert gets few rows, so its means are drawn towards those of all experts. A floor keeps inputs that
  // these prompts left near zero from counting for nothing.
  std::vector<float> importance() const {
    constexpr double kPriorRows = 8;
    constexpr double kFloor = 0.1;    // of the median
    constexpr double kMostShare = 4;  // of the mean group's rows, so that a shared expert does not dominate
    const int all_rows = std::max(std::reduce(rows.begin(), rows.end()), 1);
    std::vector<double> pooled(sums[0].size());
    for (std::size_t group = 0; group < sums.size(); ++group) {
      const double weight =
          std::min(kMostShare * all_rows / static_cast<double>(sums.size()) / std::max(rows[group], 1), 1.0);
      for (std::size_t i = 0; i < pooled.size(); ++i) pooled[i] += weight * (sums[group][i] / all_rows);
    }
    std::vector<double> sorted = pooled;
    std::ranges::nth_element(sorted, sorted.begin() + std::ssize(sorted) / 2);
    const double median = sorted[sorted.size() / 2];
    std::vector<float> result;
    for (std::size_t group = 0; group < sums.size(); ++group) {
      for (std::size_t i = 0; i < pooled.size(); ++i) {
        const double mean = (sums[group][i] + kPriorRows * pooled[i]) / (rows[group] + kPriorRows);
        result.push_back(
            static_cast<float>(median > 0 ? std::min(kFloor + mean / median, kMaxImportance) : 1));
      }
    }
    return result;
  }
};

class InputObserver {
 public:
  explicit InputObserver(Backend& backend) : downloader_(backend) {}

  void observe(const MatmulOp& op) {
    const Weight& weight = op.weight;
    if (weight.precision != Precision::kInt4 || op.in.rows == 0) return;
    Squares& squares = squares_[&weight];
    squares.sums.resize(weight.groups, std::vector<float>(weight.inputs));
    squares.rows.resize(weight.groups);
    std::vector<int> starts;
    if (op.groups.starts.data != nullptr) {
      const std::span fetched = downloader_.fetch(op.groups.starts.first(weight.groups + 1));
      starts.assign(fetched.begin(), fetched.end());
    }
    const RowGroups groups{{starts.empty() ? nullptr : starts.data(), static_cast<int>(starts.size())}};
    Matrix in = op.in;
    in.data = downloader_.fetch(
        in.data, size_of(in.type) * (std::size_t{1} * (in.rows - 1) * in.stride + weight.inputs));
    for (int group = 0; group < weight.groups; ++group) {
      const int end = groups.start(group + 1, weight.groups, in.rows);
      for (int row = groups.start(group, weight.groups, in.rows); row < end; ++row, ++squares.rows[group]) {
        for (int i = 0; i < weight.inputs; ++i) {
          const float x = in.type == DType::kF32 ? in.row<float>(row)[i] : to_float(in.row<Bf16>(row)[i]);
          squares.sums[group][i] += std::abs(x) < 1e15F ? x * x : 0;  // leaves out what has overflowed
        }
      }
    }
  }

  Importances importances() const {
    Importances all;
    for (const auto& [weight, squares] : squares_) all[weight] = squares.importance();
    return all;
  }

 private:
  Downloader downloader_;
  std::map<const Weight*, Squares> squares_;
};

// Random tokens find the large inputs as well as real text does. Low ids are drawn most, since they are the
// common tokens.
std::vector<Token> probe_prompt(int index, int length, int vocabulary) {
  std::vector<Token> prompt(length);
  for (int i = 0; i < length; ++i) {
    const double fraction = random_fraction(index, i);
    prompt[i] = static_cast<Token>(fraction * fraction * fraction * vocabulary);
  }
  return prompt;
}

}  // namespace

Importances measure_importances(const Model& model) {
  const ModelInfo& info = model.info();
  const int length = std::min(kPromptLength, info.max_length - 1);
  Limits limits{.max_batch = 1,
                .max_length = length + 1,
                .prefill_chunk = length,
                .kv_shards = model.rank_layout().dcp};
  limits.blocks = limits.ample_blocks();
  Scheduler scheduler(limits, nullptr, {info.expiring_window(), info.recurrent_layers > 0});
  for (int i = 0; i < kPrompts; ++i) {
    TokenizedRequest request =
        make_tokenized_request(probe_prompt(i, length, info.vocabulary), {.max_tokens = 1, .temperature = 0},
                               info.vocabulary, limits.max_length);
    request.scores_prompt = true;  // so that the last layer and the head get all rows
    scheduler.add(i, std::move(request));
  }
  ModelRunner runner(model, limits, {}, nullptr);
  InputObserver observer(model.backend());
  const auto run_all = [&] {
    while (scheduler.unfinished() > 0) {
      const StepPlan plan = scheduler.plan();
      runner.start(plan);
      while (!runner.is_ready()) runner.advance();
      runner.finish();
      scheduler.consume(plan, 0, runner.collect().outcomes[0]);
    }
  };
  model.stack().observe_matmuls([&](const MatmulOp& op) { observer.observe(op); }, run_all);
  return observer.importances();
}

}  // namespace forerun
