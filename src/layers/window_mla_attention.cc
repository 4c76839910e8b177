// The attention of DeepSeek-V4's drafter.
#include <cmath>

#include "layers/weight_loader.h"
#include "models/latent_attention.h"

namespace forerun {
namespace {

class WindowAttention final : public LatentAttention {
 public:
  WindowAttention(WeightLoader& loader, const ModelConfig& config, const LatentConfig& own,
                  const std::string& name)
      : shape_(own.shape),
        key_norm_(loader.norm(name + "kv_norm", shape_.value)),
        narrow_norm_(loader.norm(name + "q_norm", own.query_rank)),
        sinks_(loader.vector(name + "attn_sink", shape_.heads)) {
    const int width = shape_.heads * shape_.value;
    loader.defer(keys_, loader.linear({{name + "wkv", shape_.value}}, {config.hidden}));
    loader.defer(narrow_, loader.linear({{name + "wq_a", own.query_rank}}, {config.hidden}));
    loader.defer(queries_, loader.linear({{name + "wq_b", width}}, {own.query_rank}));
    loader.defer(groups_, in_groups(loader.linear({{name + "wo_a", own.output_groups * own.output_rank}},
                                                  {width / own.output_groups}),
                                    own.output_groups));
    loader.defer(output_,
                 loader.linear({{name + "wo_b", config.hidden}}, {own.output_groups * own.output_rank}));
  }

  void store(const LatentPass& pass, Matrix input) const override {
    const Matrix keys = pass.memory.keys.first(input.rows);
    pass.ops.enqueue(MatmulOp{input, *keys_, keys});
    pass.ops.enqueue(WindowMlaStoreOp{shape_, pass.batch.rows, pass.rotations, keys, key_norm_.scale,
                                      key_norm_.epsilon, pass.cells});
  }

  void attend(const LatentPass& pass, Matrix input, Matrix out, Write write) const override {
    Backend& ops = pass.ops;
    const LatentMemory& memory = pass.memory;
    const int items = shape_.heads * input.rows;
    const Matrix narrow = memory.narrow_normed.first(input.rows);
    const Matrix projected = memory.projected.first(input.rows);
    const Matrix mixed = memory.mixed.first(items);
    const Matrix grouped = memory.grouped.first(groups_->groups * input.rows);
    const Matrix attended = memory.attended.first(input.rows);
    ops.enqueue(MatmulOp{input, *narrow_, memory.narrow.first(input.rows)});
    ops.enqueue(RmsNormOp{memory.narrow, narrow_norm_, narrow});
    ops.enqueue(MatmulOp{narrow, *queries_, projected});
    ops.enqueue(WindowMlaQueryOp{shape_, pass.rotations, projected, key_norm_.epsilon, memory.queries});
    MlaAttentionOp job = pass.job(1 / std::sqrt(static_cast<float>(shape_.value)), mixed);
    job.sinks = sinks_;
    ops.enqueue(job);
    ops.enqueue(InverseRopeOp{shape_, pass.rotations, mixed, grouped});
    ops.enqueue(MatmulOp{grouped, *groups_, memory.values.first(grouped.rows)});
    ops.enqueue(ConcatGroupsOp{memory.values, attended});
    ops.enqueue(MatmulOp{attended, *output_, out, write});
  }

  std::size_t pass_bytes() const override {
    return bytes_of({&keys_, &narrow_, &queries_, &groups_, &output_});
  }

 private:
  MlaShape shape_;
  Norm key_norm_;
  Norm narrow_norm_;
  const float* sinks_;
  std::unique_ptr<Weight> keys_;
  std::unique_ptr<Weight> narrow_;
  std::unique_ptr<Weight> queries_;
  std::unique_ptr<Weight> groups_;
  std::unique_ptr<Weight> output_;
};

}  // namespace

std::unique_ptr<LatentAttention> load_window_attention(WeightLoader& loader, const ModelConfig& config,
                                                       const LatentConfig& own, const std::string& name) {
  return std::make_unique<WindowAttention>(loader, config, own, name);
}

}  // namespace forerun
