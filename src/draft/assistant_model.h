#pragma once

#include <memory>
#include <string>

#include "draft/draft_model.h"

// Gemma 4's assistants. They have no KV: their layers make only queries, and read the target's.
namespace forerun {

struct AssistantConfig {
  ModelConfig shape;
  // If there are clusters of tokens, only those of the likeliest get logits.
  Routing clusters;
  std::vector<int> layers_read;  // the target's, by each of its own
};

bool is_assistant(const Tensors& tensors);

// `source` names the config in errors.
AssistantConfig read_assistant_config(const Json& config, const std::string& source,
                                      const ModelConfig& target);

struct AssistantModel final : DraftModel {
  AssistantModel(const Model& model, const AssistantConfig& config, Tensors& tensors, Precision precision);

  std::string name() const override { return "assistant"; }
  std::string describe() const override;
  std::size_t bytes() const override { return bytes_; }
  DraftProfile profile() const override;
  std::unique_ptr<Drafter> start(Arena arena, const RoundSizes& sizes, bool with_lookup) const override;

  Caches borrow(const Caches& targets) const;

  const Model& target;
  Routing clusters;
  std::vector<int> layers_read;
  Arena vectors;
  Layers layers;
  std::unique_ptr<Weight> input;   // from a token's embedding beside a state
  std::unique_ptr<Weight> output;  // to the next state
  Norm final_norm;
  std::unique_ptr<Weight> centroids;
  std::unique_ptr<Weight> head;  // with a group for each cluster
  DeviceSpan<Token> tokens;      // of its columns

 private:
  void load_head(WeightLoader& loader, Tensors& tensors);

  std::size_t bytes_ = 0;
};

}  // namespace forerun
