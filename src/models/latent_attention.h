#pragma once

#include <memory>
#include <string>

#include "backend/arena.h"
#include "layers/context_parallel.h"

// Attention in which all heads share one cached vector for each token.
namespace forerun {

class WeightLoader;

struct LatentMemory {
  LatentMemory() = default;
  LatentMemory(Arena& arena, DType activations, const LatentConfig& config, int max_rows, int max_length);

  Matrix keys;
  Matrix narrow;  // the queries' own latent vector
  Matrix narrow_normed;
  Matrix projected;
  // With a row for each head and row.
  Matrix plain;
  Matrix queries;
  Matrix mixed;
  Matrix grouped;  // these two by group of the output, which unless they are set is a head
  Matrix values;

  Matrix attended;
  Matrix index_keys;
  Matrix index_queries;
  Matrix index_weights;
  DeviceTable<float> index_scores;
  DeviceTable<int> selected;
};

// What the layer around it provides.
struct LatentPass {
  Backend& ops;
  const Batch& batch;
  Matrix rotations;
  DeviceTable<Bf16> cells;
  const LatentMemory& memory;
  AttentionSpace space;
  int window;
  const ContextSplit* split;  // null unless the batch is
  int rope;

  MlaAttentionOp job(float scale, Matrix out) const {
    return {batch,           cells,   memory.queries.first(out.rows),
            scale,           out,     memory.selected,
            window,          nullptr, space.scratch,
            space.max_length};
  }
};

class LatentAttention {
 public:
  virtual ~LatentAttention() = default;
  virtual void store(const LatentPass& pass, Matrix input) const = 0;
  virtual void attend(const LatentPass& pass, Matrix input, Matrix out,
                      Write write) const = 0;  // after store()
  virtual std::size_t pass_bytes() const = 0;
};

// `name` is the prefix of its tensors. DeepSeek's is always absorbed, since what was once decoded may be
// prefilled again and must get the same bits.
std::unique_ptr<LatentAttention> load_absorbed_attention(WeightLoader& loader, const ModelConfig& config,
                                                         const LatentConfig& own, const std::string& name);
std::unique_ptr<LatentAttention> load_window_attention(WeightLoader& loader, const ModelConfig& config,
                                                       const LatentConfig& own, const std::string& name);

}  // namespace forerun
