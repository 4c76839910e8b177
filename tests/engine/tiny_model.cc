#include "engine/tiny_model.h"

#include <algorithm>

#include "draft/block_model.h"
#include "draft/eagle_model.h"
#include "draft/model_drafter.h"

namespace forerun {

LlamaConfig tiny_config() {
  LlamaConfig config{{.vocabulary = kTinyVocabulary,
                      .hidden = 26,
                      .intermediate = 41,
                      .num_layers = 2,
                      .max_length = 512,
                      .norm = {26, 1e-6F}}};
  for (const int window : {0, 45}) {
    config.add_layer({.hidden = 26,
                      .heads = {4, 2, 8},
                      .rope = {.frequencies = {1, 0.2F, 0.04F, 0.008F}, .max_length = 512},
                      .window = window,
                      .qkv_bias = true,
                      .qk_norm = config.norm});
  }
  return config;
}

Model make_tiny_model(Backend& backend, const ModelOptions& options) {
  return {backend, llama_decoder(tiny_config()), *make_random_tensors(1, true), {}, options};
}

std::vector<std::unique_ptr<DraftModel>> neural_drafters(const Model& target) {
  const auto own = make_random_tensors(1, true);
  const auto other = make_random_tensors(2, true);
  const DraftOptions options{target.backend().traits().drafters};
  const EagleConfig eagle{.shape = tiny_config(), .first_layer = "layers.0.", .aux_layers = {0, 1, 2}};
  const BlockConfig block{.shape = tiny_config(),
                          .causal = {false, true},
                          .aux_layers = {0, 2},
                          .size = 19,
                          .shifted = true,
                          .markov = Markov::kRnn,
                          .rank = 5,
                          .has_confidence = true};
  std::vector<std::unique_ptr<DraftModel>> drafters;
  drafters.push_back(std::make_unique<EagleModel>(target, *own, eagle, *other, options));
  drafters.push_back(std::make_unique<BlockModel>(target, *own, block, *other, options));
  drafters.push_back(make_self_drafter(target, *own, {Precision::kInt4}));
  drafters.push_back(make_model_drafter(target, target.spec(), *other, options));
  return drafters;
}

void Answer::add(const Progress& progress) {
  FORERUN_CHECK(finish == Finish::kNone);
  for (const SampledToken& sample : progress.samples) {
    tokens.push_back(sample.token);
    logprobs.push_back(sample.logprob);
  }
  finish = progress.finish;
}

std::ostream& operator<<(std::ostream& out, const Answer& answer) {
  for (std::size_t i = 0; i < answer.tokens.size(); ++i)
    out << answer.tokens[i] << ':' << std::hexfloat << answer.logprobs[i] << ' ';
  return out;
}

Limits roomy_limits(int max_batch, int max_length, int prefill_chunk, int nodes) {
  Limits limits{max_batch, max_length, prefill_chunk, 0, {nodes, max_batch * nodes}};
  limits.blocks = limits.ample_blocks();
  return limits;
}

Answers generate(const Model& model, const Limits& limits, const std::vector<TokenizedRequest>& requests,
                 Drafter* drafter, const std::vector<Token>& eos_tokens) {
  EngineCore core(model, limits, eos_tokens, drafter);
  for (const TokenizedRequest& request : requests) core.add(request);
  Answers answers{.each = std::vector<Answer>(requests.size())};
  while (core.unfinished() > 0) {
    const StepReport report = core.step();
    for (const auto [id, cached] : report.admitted) {
      answers.cached += cached;
      const auto answered = static_cast<int>(answers.each[id].tokens.size());
      if (answered > 0)  // the last token was sampled, but never ran
        answers.most_recomputed =
            std::max(answers.most_recomputed, requests[id].prompt_length + answered - 1 - cached);
    }
    for (const Progress& progress : report.progress) {
      answers.each[progress.id].add(progress);
      answers.accepted += static_cast<int>(progress.samples.size()) - 1;
      answers.longest_run = std::max(answers.longest_run, static_cast<int>(progress.samples.size()));
    }
  }
  FORERUN_CHECK(core.total(&Scheduler::free_blocks) == limits.blocks);
  answers.preemptions = core.total(&Scheduler::preemptions);
  answers.graphs = core.runner().graphs();
  return answers;
}

}  // namespace forerun
