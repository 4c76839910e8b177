#pragma once

#include <functional>
#include <map>
#include <memory>
#include <span>

#include "bench/bench.h"
#include "bench/prompts.h"
#include "runtime/engine_core.h"

namespace forerun {

struct Answer {
  std::vector<Token> tokens;
  std::vector<float> logprobs;

  bool operator==(const Answer&) const = default;
};

// One way to decode, such as plain or with a drafter, with its own EngineCore and timer. start() allocates.
class BenchVariant {
 public:
  struct Spec {
    std::string name;
    std::function<Limits()> limits;
    std::function<std::unique_ptr<Drafter>(const Limits&)> drafter;
    TreeShape tree;
  };

  // What all variants share. It must outlive them.
  struct Context {
    const Model& model;
    std::vector<Token> eos_tokens;
    bool prompts_first;
    Meter* meter;  // may be null
  };

  BenchVariant(const Context& context, Spec spec) : context_(context), spec_(std::move(spec)) {}

  void start(std::span<const BenchPrompt> prompts);
  bool is_done() const { return core_->unfinished() == 0; }
  void step();
  void finish();
  void free_memory();

  const std::string& name() const { return spec_.name; }
  const std::vector<Answer>& answers() const { return answers_; }
  const DraftingResult& tally() const { return tally_; }

 private:
  void create_core(std::span<const BenchPrompt> prompts);
  void submit(std::span<const BenchPrompt> prompts);
  void prefill_first(std::span<const BenchPrompt> prompts);

  const Context& context_;
  Spec spec_;
  Limits limits_;
  std::unique_ptr<Drafter> drafter_;
  std::unique_ptr<EngineCore> core_;
  std::map<RequestId, std::size_t> index_;  // into answers_
  std::vector<Answer> answers_;
  DraftingResult tally_;
  int started_ = 0;          // requests that have their first token
  int clock_starts_at_ = 1;  // decode time counts once this many have started
};

}  // namespace forerun
