#pragma once

#include <optional>

#include "load/pooling_spec.h"
#include "models/model.h"

namespace forerun {

// The transformer of an embedding model or a reranker: an encoder, or a decoder without its LM head.
class PoolingModel {
 public:
  struct Memory {
    Caches caches;
    Activations activations;
    Matrix states;  // each row's, after the final norm
  };

  PoolingModel(Backend& backend, const PoolingSpec& spec, Tensors& tensors, const EngineOptions& options,
               const Notify& notify);

  const LayerStack& stack() const { return decoder_ ? decoder_->stack() : encoder_stack_; }
  Memory allocate(Arena& arena, const PassSizes& sizes, int blocks) const;

  // Fills memory.states. In `whole`, each row sees its whole text.
  void forward(const Batch& causal, const Batch& whole, DeviceSpan<int> token_types,
               const Memory& memory) const;

 private:
  LayerStack encoder_stack_;
  std::optional<Bert> encoder_;
  std::optional<Model> decoder_;
};

}  // namespace forerun
