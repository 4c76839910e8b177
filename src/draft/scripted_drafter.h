#pragma once

#include <map>
#include <vector>

#include "backend/arena.h"
#include "draft/drafter.h"

namespace forerun {

// A drafter for tests and benchmarks. It knows the answers from an earlier run, and hides them in random
// trees of the full size. Verification is real, so benchmarks get any acceptance rate, and tests trees of
// every shape.
class ScriptedDrafter final : public Drafter {
 public:
  struct Options {
    int slots;
    int max_length;
    int vocabulary;
    float acceptance;  // the chance that the right path goes one node deeper
    std::uint64_t seed = 0;
  };

  ScriptedDrafter(Backend& backend, const Options& options);

  // A request with this prompt and seed will produce `output`.
  void learn(std::vector<Token> prompt, std::uint64_t seed, const std::vector<Token>& output);

  void admit(int slot, std::span<const Token> tokens, const Sampling& sampling,
             const TreeShape& shape) override;
  DraftWork propose(const Proposal& proposal) override;

 private:
  Backend& backend_;
  Options options_;
  Arena arena_;
  DeviceTable<Token> scripts_;
  std::multimap<std::uint64_t, std::vector<Token>> known_;  // by seed
};

}  // namespace forerun
