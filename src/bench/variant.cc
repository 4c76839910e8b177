#include "bench/variant.h"

#include <algorithm>

#include "base/fail.h"
#include "base/stopwatch.h"

namespace forerun {

// A queued back end first runs the ends of the prompts for a while, so that it captures most of its graphs
// off the clock.
void BenchVariant::enter(std::span<const BenchPrompt> prompts) {
  constexpr int kPromptTokens = 32;
  constexpr int kNewTokens = 64;
  limits_ = entry_.limits();
  drafter_ = entry_.drafter(limits_);
  core_ = std::make_unique<EngineCore>(track_.model, limits_, track_.eos_tokens, drafter_.get());
  if (!track_.model.backend().traits().runs_ahead()) return;
  std::vector<BenchPrompt> brief(
      prompts.begin(), prompts.begin() + std::min<std::ptrdiff_t>(limits_.max_batch, std::ssize(prompts)));
  for (auto& [category, job] : brief) {
    const int wanted = std::min(job.max_length - job.prompt_length, kNewTokens);
    job.prompt_length = std::min(job.prompt_length, kPromptTokens);
    job.tokens.erase(job.tokens.begin(), job.tokens.end() - job.prompt_length);
    job.max_length = job.prompt_length + wanted;
  }
  submit(brief);
  finish();
}

void BenchVariant::submit(std::span<const BenchPrompt> prompts) {
  index_.clear();
  for (const BenchPrompt& prompt : prompts) {
    TokenizedRequest job = prompt.job;
    job.tree = entry_.tree;
    index_.emplace(core_->add(std::move(job)), index_.size());
  }
  answers_.assign(prompts.size(), {});
  tally_ = {.requests = static_cast<int>(prompts.size()), .runs = 1};
  started_ = 0;
  on_clock_ = 1;
}

void BenchVariant::read_prompts(std::span<const BenchPrompt> prompts) {
  on_clock_ = std::min(limits_.max_batch, tally_.requests);
  int blocks = 0;
  for (const BenchPrompt& prompt : prompts.first(on_clock_))
    blocks += ceil_div(prompt.job.prompt_length, kBlockTokens) + 1;
  if (on_clock_ > 1 && blocks + 1 > limits_.blocks)
    fail("not enough memory to hold {} prompts at once for {}; lower the batch or --context", on_clock_,
         name());
  core_->limit_nodes(0);
  while (started_ < on_clock_) step();
  core_->limit_nodes(kMaxNodes);
}

void BenchVariant::start(std::span<const BenchPrompt> prompts) {
  if (!core_) enter(prompts);
  submit(prompts);
  if (track_.prompts_first) read_prompts(prompts);
  if (track_.meter != nullptr) track_.meter->read();
}

void BenchVariant::step() {
  const Stopwatch watch;
  const StepReport report = core_->step();
  (started_ >= on_clock_ ? tally_.seconds : tally_.first_token_seconds) += watch.seconds();
  tally_.steps += started_ >= on_clock_ ? 1 : 0;
  for (const Progress& progress : report.progress) {
    Answer& answer = answers_[index_.at(progress.id)];
    if (answer.tokens.empty()) {
      ++started_;
    } else {
      tally_.tokens += static_cast<int>(progress.samples.size());
      tally_.drafted += progress.drafts.verified;
      tally_.rounds += 1;
    }
    for (const SampledToken& pick : progress.samples) {
      answer.tokens.push_back(pick.token);
      answer.logprobs.push_back(pick.logprob);
    }
  }
}

void BenchVariant::finish() {
  while (!is_done()) step();
  core_->step();  // hears of a round that is still in flight, which would run on another's clock
  if (track_.meter != nullptr) tally_.parts = track_.meter->read();
}

void BenchVariant::retire() {
  core_.reset();
  drafter_.reset();
}

}  // namespace forerun
