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

// One way to decode, with a generator and a clock of its own. It takes its memory when it first starts.
class BenchVariant {
 public:
  struct Entry {
    std::string name;
    std::function<Limits()> limits;
    std::function<std::unique_ptr<Drafter>(const Limits&)> drafter;
    TreeShape tree;
  };

  // What all contenders share. It must outlive them.
  struct Track {
    const Model& model;
    std::vector<Token> eos_tokens;
    bool prompts_first;
    Meter* meter;  // may be null
  };

  BenchVariant(const Track& track, Entry entry) : track_(track), entry_(std::move(entry)) {}

  void start(std::span<const BenchPrompt> prompts);
  bool is_done() const { return core_->unfinished() == 0; }
  void step();
  void finish();
  // Gives the memory back.
  void retire();

  const std::string& name() const { return entry_.name; }
  const std::vector<Answer>& answers() const { return answers_; }
  const DraftingResult& tally() const { return tally_; }

 private:
  void enter(std::span<const BenchPrompt> prompts);
  void submit(std::span<const BenchPrompt> prompts);
  void read_prompts(std::span<const BenchPrompt> prompts);

  const Track& track_;
  Entry entry_;
  Limits limits_;
  std::unique_ptr<Drafter> drafter_;
  std::unique_ptr<EngineCore> core_;
  std::map<RequestId, std::size_t> index_;
  std::vector<Answer> answers_;
  DraftingResult tally_;
  int started_ = 0;   // requests that have their first token
  int on_clock_ = 1;  // from so many on
};

}  // namespace forerun
