#pragma once

#include "layers/group_rms_norm.h"
#include "layers/linear.h"

// Hyper-connections: the residual is several streams. A sublayer reads a learnt mixture of them, and its
// output, the *branch*, goes back to each with a learnt weight.
namespace forerun {

struct StreamsConfig {
  NormConfig norm;  // of one stream
  int streams = 0;
  int rank = 0;  // of GatedHyperConnection's gates
  // These are ManifoldHyperConnection's.
  float epsilon = 0;
  int sinkhorn_rounds = 0;

  int width() const { return streams * norm.size; }
  GroupNormConfig norm_by_stream() const { return {{width(), norm.epsilon, norm.offset}, streams}; }
};

class HyperConnection {
 public:
  // After the last layer, a connection only reads.
  enum class Use { kAroundSublayer, kOutput };

  virtual ~HyperConnection() = default;

  // Returns the mixture of the streams, and zeroes the branch.
  virtual Matrix read(const Forward& f, Matrix streams) const = 0;
  virtual void write(const Forward& f, Matrix streams) const = 0;
  Output branch(const Forward& f, Matrix streams) const { return add_to(f[branch_].first(streams.rows)); }

 protected:
  HyperConnection(const Builder& b, const StreamsConfig& c) : branch_(b.f32("branch", c.norm.size)) {}

 private:
  Scratch<Matrix> branch_;
};

// DeepSeek-V4's mHC, which also mixes the streams with a doubly stochastic matrix. read() returns fp32.
class ManifoldHyperConnection final : public HyperConnection {
 public:
  // The tensors are `name` followed by _fn, _base and _scale.
  ManifoldHyperConnection(const Builder& b, const std::string& name, const StreamsConfig& config, Use use);

  Matrix read(const Forward& f, Matrix streams) const override;
  void write(const Forward& f, Matrix streams) const override;

 private:
  void load(WeightLoader& loader, const std::string& name, const StreamsConfig& config);

  int logits_;
  int sinkhorn_rounds_;  // 0 for Use::kOutput
  Norm norm_;
  WeightPtr projection_;
  MixLogits weights_;
  Scratch<Matrix> normed_, projected_, input_;
  Scratch<DeviceSpan<StreamMix>> mixes_;
};

// Qwen4's, which gates each element of the normed streams. It takes the place of a sublayer's norm, so read()
// returns a matmul's input, or fp32 for Use::kOutput.
class GatedHyperConnection final : public HyperConnection {
 public:
  GatedHyperConnection(const Builder& b, const StreamsConfig& config, Use use);

  Matrix read(const Forward& f, Matrix streams) const override;
  void write(const Forward& f, Matrix streams) const override;

 private:
  GroupRmsNorm norm_;
  Linear down_;  // the gates' low-rank input, and then the logits of the branch's weights
  Linear up_;
  Scratch<Matrix> normed_, reduced_, activated_, gates_, input_;
};

}  // namespace forerun
