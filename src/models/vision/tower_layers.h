#pragma once

#include <deque>

#include "layers/gqa_attention.h"
#include "layers/layer_norm.h"
#include "layers/mlp.h"
#include "models/pre_norm_layer.h"
#include "models/vision/tower.h"

// The layers that vision towers share.
namespace forerun {

// A scratch matrix with a row for each square of a chunk.
class SquareBuffer {
 public:
  enum Type { kF32, kActivations };

  SquareBuffer(const Builder& b, const TowerConfig& c, std::string_view name, Type type, int cols);

  Matrix operator()(const PatchChunk& chunk) const { return chunk.f[scratch_].first(chunk.squares()); }

 private:
  Scratch<Matrix> scratch_;
};

// Uploads `rows` vectors of `width`, which lie `stride` apart in `values`.
DeviceTable<float> upload_table(WeightLoader& loader, std::span<const float> values, int rows, int width,
                                std::size_t stride);

// A convolution whose stride is its size, run as a matmul on the patches. It stores the chunk's states.
class PatchConvolution {
 public:
  // The weight is [output, channel, y, x], or with `has_frames` [output, channel, frame, y, x].
  PatchConvolution(const Builder& b, const TowerConfig& c, bool has_bias, bool has_frames = false);
  PatchConvolution(const PatchConvolution&) = delete;
  PatchConvolution& operator=(const PatchConvolution&) = delete;

  void operator()(const PatchChunk& chunk) const;

 private:
  PatchFormat format_;
  WeightPtr weight_;
  Scratch<Matrix> patches_;
};

// Learnt positions on a square grid with that `side`.
class SquarePositions {
 public:
  SquarePositions(const Builder& b, int side, int hidden);
  SquarePositions(const SquarePositions&) = delete;
  SquarePositions& operator=(const SquarePositions&) = delete;

  void add(const PatchChunk& chunk) const {
    chunk.f.enqueue(AddSquarePositionsOp{chunk.grid, table_, side_, chunk.states});
  }

 private:
  int side_;
  DeviceTable<float> table_;
};

// A Linear that may clamp each part's input and output to stored bounds, as in Gemma 4. The bounds lie beside
// the part's module. Parts with bounds must be multiples of kStrideUnit wide, except the last.
class ClampedLinear {
 public:
  ClampedLinear(const Builder& b, const std::vector<LinearPart>& parts, int inputs, bool has_bias,
                bool clamps);

  // With bounds, `out` must store.
  void operator()(const Forward& f, Matrix in, Output out) const;

 private:
  struct Bounds {
    float input_min, input_max, output_min, output_max;
  };

  std::deque<Linear> linears_;  // one for each part if there are bounds, and else one for all
  std::deque<Bounds> bounds_;
  Scratch<Matrix> clamped_;
};

struct TowerAttentionConfig {
  GqaNames names;
  bool has_bias = false;
  // Gemma 4's options.
  bool clamps = false;
  // If not 0, Q, K and V get an RMSNorm for each head, and scores are not scaled.
  float head_epsilon = 0;
  RowOrder head_order;  // for each element of a query or a key, the stored one
};

// Attention in which every patch sees the whole tile. So all chunks must run project() before any attend().
class TowerAttention {
 public:
  TowerAttention(const Builder& b, const TowerConfig& tower, const TowerAttentionConfig& c);

  void project(const PatchChunk& chunk, Matrix in) const;
  void attend(const PatchChunk& chunk, Output out) const;

 private:
  ClampedLinear qkv_;
  ClampedLinear output_;
  Rotary norms_;
  Scratch<Matrix> projected_;
  Scratch<Matrix> attended_;
};

// down(act(gate(x)) * up(x)) in separate steps, for what a gated matmul cannot do: clamps, or the exact GELU.
class UnfusedMlp final : public Sublayer {
 public:
  UnfusedMlp(const Builder& b, const MlpConfig& c, bool clamps);

  void operator()(const Forward& f, const LinearInput& in, Output out) const override;

 private:
  ClampedLinear gate_, up_, down_;
  ActivationOp::Function activation_;
  Scratch<Matrix> projected_, activated_;
};

// If `c` has a gate, c.activation must be the gate's.
std::unique_ptr<Sublayer> make_tower_mlp(const Builder& b, const MlpConfig& c, bool clamps);

// A pre-norm transformer layer.
template <class NormKind>
struct TowerLayer {
  NormKind attention_norm;
  TowerAttention attention;
  NormKind mlp_norm;
  std::unique_ptr<Sublayer> mlp;

  struct Config {
    NormConfig norm;
    TowerAttentionConfig attention;
    MlpConfig mlp;
    LayerNames names;
  };

  TowerLayer(const Builder& b, const TowerConfig& tower, const Config& c)
      : attention_norm(b / c.names.attention_norm, c.norm),
        attention(b / c.names.attention, tower, c.attention),
        mlp_norm(b / c.names.mlp_norm, c.norm),
        mlp(make_tower_mlp(b / c.names.mlp, c.mlp, false)) {}

  void operator()(PatchChunks chunks) const {
    for (const PatchChunk& chunk : chunks) attention.project(chunk, attention_norm(chunk.f, chunk.states));
    for (const PatchChunk& chunk : chunks) {
      attention.attend(chunk, add_to(chunk.states));
      (*mlp)(chunk.f, mlp_norm(chunk.f, chunk.states), add_to(chunk.states));
    }
  }
};

// second(act(first(x))), from a row for each square to the text model's width.
class Projector {
 public:
  struct Config {
    std::string first;
    std::string second;
    int inputs;
    int width;
    bool has_bias;
    ActivationOp::Function activation = ActivationOp::Function::kGelu;
  };

  Projector(const Builder& b, const TowerConfig& tower, const Config& c);

  Matrix operator()(const PatchChunk& chunk, Matrix in) const;

 private:
  Linear first_, second_;
  ActivationOp::Function activation_;
  SquareBuffer projected_, activated_, out_;
};

}  // namespace forerun
