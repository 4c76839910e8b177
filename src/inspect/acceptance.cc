#include "inspect/acceptance.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <numeric>
#include <set>

#include "draft/tree_choices.h"
#include "load/drafter_setup.h"
#include "runtime/engine_core.h"
#include "runtime/tokenized_request.h"

namespace forerun {
namespace {

constexpr int kDepth = 4;
constexpr int kTokens = 48;
constexpr std::array kPrompts{"Why do the seasons change?", "Write a Python function that reverses a string.",
                              "Suggest a weekend plan for a rainy city.",
                              "What is 15% of 240? Show your steps."};

std::vector<Token> encode(const ModelText& text, const char* prompt, int vocabulary) {
  if (text.has_chat_template())
    return text.encode(Chat{Json::array({{{"role", "user"}, {"content", prompt}}}).dump()});
  if (text.tokenizer()) return text.encode(prompt);
  std::vector<Token> tokens;
  for (const char letter : std::string_view(prompt)) tokens.push_back(letter % vocabulary);
  return tokens;
}

}  // namespace

double Acceptance::tokens_per_round() const { return std::reduce(by_depth.begin(), by_depth.end(), 1.0); }

Acceptance measure_acceptance(const Model& model, const DraftModel* neural, const ModelText& text) {
  const ModelInfo& info = model.info();
  constexpr int kBatch = kPrompts.size();
  constexpr int kRows = kBatch * (kDepth + 1);
  Limits limits{.max_batch = kBatch,
                .prefill_chunk = model.backend().traits().prefill_chunk,
                .drafts = {.max_nodes = kDepth + 1,
                           .max_rows = kRows,
                           .drafter = neural != nullptr ? neural->profile() : DraftProfile{}}};
  std::vector<std::vector<int>> chain;
  for (int depth = 1; depth <= kDepth && neural != nullptr; ++depth) chain.emplace_back(depth, 0);
  std::vector<TokenizedRequest> requests;
  for (const char* prompt : kPrompts) {
    requests.push_back(make_tokenized_request(encode(text, prompt, info.vocabulary),
                                              {.max_tokens = kTokens, .temperature = 0}, info.vocabulary,
                                              info.max_length));
    requests.back().tree = shape_from_choices(chain);
    limits.max_length = std::max(limits.max_length, requests.back().max_length);
  }
  limits.blocks = limits.ample_blocks();

  const std::unique_ptr<Drafter> drafter = make_drafter(model, neural, false, limits);
  EngineCore core(model, limits, text.eos_tokens(), drafter.get());
  for (const TokenizedRequest& request : requests) core.add(request);
  Acceptance acceptance{std::vector<double>(kDepth)};
  std::set<RequestId> started;
  int rounds = 0;
  while (core.unfinished() > 0) {
    for (const Progress& progress : core.step().progress) {
      // A request's first round has no drafts, and its last may be cut short.
      if (started.insert(progress.id).second || progress.finish != Finish::kNone) continue;
      ++rounds;
      for (std::size_t depth = 1; depth < progress.samples.size(); ++depth)
        acceptance.by_depth[depth - 1] += 1;
    }
  }
  for (double& share : acceptance.by_depth) share /= std::max(rounds, 1);
  return acceptance;
}

}  // namespace forerun
