#include "bench/variant.h"

#include <algorithm>

#include "base/fail.h"
#include "base/stopwatch.h"

namespace forerun {

// On a GPU it also warms up on shortened prompts, so that most CUDA graphs are captured before timing starts.
void BenchVariant::create_core(std::span<const BenchPrompt> prompts) {
  constexpr int kPromptTokens = 32;
  constexpr int kNewTokens = 64;
  limits_ = spec_.limits();
  drafter_ = spec_.drafter(limits_);
  core_ = std::make_unique<EngineCore>(context_.model, limits_, context_.eos_tokens, drafter_.get());
  if (!context_.model.backend().traits().runs_ahead()) return;
  std::vector<BenchPrompt> warm_up(
      prompts.begin(), prompts.begin() + std::min<std::ptrdiff_t>(limits_.max_batch, std::ssize(prompts)));
  for (auto& [category, request] : warm_up) {
    const int wanted = std::min(request.max_length - request.prompt_length, kNewTokens);
    request.prompt_length = std::min(request.prompt_length, kPromptTokens);
    request.tokens.erase(request.tokens.begin(), request.tokens.end() - request.prompt_length);
    request.max_length = request.prompt_length + wanted;
  }
  submit(warm_up);
  finish();
}

void BenchVariant::submit(std::span<const BenchPrompt> prompts) {
  index_.clear();
  for (const BenchPrompt& prompt : prompts) {
    TokenizedRequest request = prompt.request;
    request.tree = spec_.tree;
    index_.emplace(core_->add(std::move(request)), index_.size());
  }
  answers_.assign(prompts.size(), {});
  tally_ = {.requests = static_cast<int>(prompts.size()), .runs = 1};
  started_ = 0;
  clock_starts_at_ = 1;
}

void BenchVariant::prefill_first(std::span<const BenchPrompt> prompts) {
  clock_starts_at_ = std::min(limits_.max_batch, tally_.requests);
  int blocks = 0;
  for (const BenchPrompt& prompt : prompts.first(clock_starts_at_))
    blocks += ceil_div(prompt.request.prompt_length, kBlockTokens) + 1;
  if (clock_starts_at_ > 1 && blocks + 1 > limits_.blocks)
    fail("not enough memory to hold {} prompts at once for {}; lower the batch or --context",
         clock_starts_at_, name());
  core_->limit_nodes(0);
  while (started_ < clock_starts_at_) step();
  core_->limit_nodes(kMaxNodes);
}

void BenchVariant::start(std::span<const BenchPrompt> prompts) {
  if (!core_) create_core(prompts);
  submit(prompts);
  if (context_.prompts_first) prefill_first(prompts);
  if (context_.meter != nullptr) context_.meter->read();
}

void BenchVariant::step() {
  const Stopwatch watch;
  const StepReport report = core_->step();
  (started_ >= clock_starts_at_ ? tally_.seconds : tally_.first_token_seconds) += watch.seconds();
  tally_.steps += started_ >= clock_starts_at_ ? 1 : 0;
  for (const Progress& progress : report.progress) {
    Answer& answer = answers_[index_.at(progress.id)];
    if (answer.tokens.empty()) {
      ++started_;
    } else {
      tally_.tokens += static_cast<int>(progress.samples.size());
      tally_.drafted += progress.drafts.verified;
      tally_.rounds += 1;
    }
    for (const SampledToken& sample : progress.samples) {
      answer.tokens.push_back(sample.token);
      answer.logprobs.push_back(sample.logprob);
    }
  }
}

void BenchVariant::finish() {
  while (!is_done()) step();
  core_->step();  // drains the round in flight, whose time would count for the next variant
  if (context_.meter != nullptr) tally_.parts = context_.meter->read();
}

void BenchVariant::free_memory() {
  core_.reset();
  drafter_.reset();
}

}  // namespace forerun
