#pragma once

#include <memory>
#include <vector>

#include "draft/draft_model.h"
#include "models/gemma4.h"

// Gemma 4's assistants. They have no KV: their layers compute only queries, and attend to the target's cache.
namespace forerun {

struct AssistantConfig {
  Gemma4Config shape;
  Routing clusters;              // if the tokens are clustered, only the likeliest clusters get logits
  std::vector<int> layers_read;  // for each layer, the target's attention layer whose KV it reads
};

bool is_assistant(const Tensors& tensors);

// `source` names the config in errors.
AssistantConfig read_assistant_config(const Json& config, const std::string& source, const ModelInfo& target);

struct AssistantModel final : DraftModel {
  AssistantModel(const Model& model, AssistantConfig config, Tensors& tensors, const DraftOptions& options);

  std::string name() const override { return "assistant"; }
  std::string describe() const override;
  std::size_t bytes() const override { return stack.bytes().device; }
  DraftProfile profile() const override;
  std::unique_ptr<Drafter> start(Arena arena, const RoundSizes& sizes, bool with_lookup) const override;

  const Model& target;
  DecoderConfig shape;
  Routing clusters;
  LayerStack stack;
  std::unique_ptr<Linear> input;  // from a token's embedding beside a hidden state
  DecoderLayers layers;
  RmsNorm final_norm;
  Linear output;  // to the next hidden state
  std::unique_ptr<Linear> centroids;
  WeightPtr head;            // with a group for each cluster
  DeviceSpan<Token> tokens;  // the target's id for each column of the logits

 private:
  void load_head(WeightLoader& loader);
};

}  // namespace forerun
