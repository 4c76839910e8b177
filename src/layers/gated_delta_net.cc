#include "layers/gated_delta_net.h"

#include <algorithm>

#include "layers/weight_loader.h"

namespace forerun {

DeltaMemory::DeltaMemory(Arena& arena, DType activations, DeltaShape shape, int layers, int max_rows,
                         int entries)
    : projected(arena.matrix(DType::kF32, max_rows, shape.channels() + shape.values())),
      factors(arena.matrix(DType::kF32, max_rows, 2 * shape.value_heads)),
      mixed(arena.matrix(DType::kF32, max_rows, shape.mixed_floats())),
      scanned(arena.matrix(DType::kF32, max_rows, shape.values())),
      gated(arena.matrix(activations, max_rows, shape.values())),
      pending(arena.matrix(DType::kF32, layers * entries, shape.channels() + shape.mixed_floats())) {}

DeltaNet::DeltaNet(WeightLoader& loader, const ModelConfig& config, Slice key_heads, const std::string& name)
    : decay_logs_(loader.vector(name + "A_log", config.recurrent.value_heads)),
      decay_biases_(loader.vector(name + "dt_bias", config.recurrent.value_heads)),
      norm_{loader.vector(name + "norm.weight", config.recurrent.value_width), config.norm_epsilon} {
  const DeltaShape shape = config.recurrent;
  const int stored = shape.channels() / key_heads.count * key_heads.whole;
  const auto stored_channel = [=](int channel) {
    const int part = std::min(channel / shape.keys(), 2);
    const int of_head = (part < 2 ? shape.keys() : shape.values()) / key_heads.count;
    return part * shape.key_width * (key_heads.whole - key_heads.count) + key_heads.first * of_head + channel;
  };
  const std::vector<float> all = loader.array(name + "conv1d.weight", {stored, 1, shape.taps});
  std::vector<float> filters(shape.channels() * shape.taps);
  for (int i = 0; i < std::ssize(filters); ++i)
    filters[i] = all[(stored_channel(i % shape.channels()) + 1) * shape.taps - 1 - i / shape.channels()];
  filters_ = loader.keep(filters);

  loader.defer(inputs_, loader.linear({{name + "in_proj_qkv", shape.channels(), stored, stored_channel},
                                       {name + "in_proj_z", shape.values()}},
                                      {config.hidden}));
  loader.defer(factors_, loader.unrounded({{name + "in_proj_b", shape.value_heads},
                                           {name + "in_proj_a", shape.value_heads}},
                                          config.hidden));
  loader.defer(output_, loader.linear({{name + "out_proj", config.hidden}}, {shape.values()}));
}

void DeltaNet::run(Backend& ops, Matrix input, const Batch& batch, const RecurrentCache& cache, int layer,
                   const DeltaMemory& memory, Matrix out, Write write) const {
  const DeltaShape shape = cache.shape;
  const int rows = input.rows;
  const Recurrence pass{cache, layer, 1, batch, memory.pending, memory.projected, memory.mixed};
  ops.enqueue(MatmulOp{input, *inputs_, memory.projected.first(rows)});
  ops.enqueue(MatmulOp{input, *factors_, memory.factors.first(rows)});
  const CausalConvOp mix{pass,        filters_,      memory.factors,
                         decay_logs_, decay_biases_, std::clamp(rows / 8, 1, 16)};
  ops.enqueue(mix);
  ops.enqueue(DeltaRuleOp{pass, memory.scanned});
  if (!batch.ancestry.is_drafters) ops.enqueue(UpdateConvStateOp{pass});
  ops.enqueue(GatedRmsNormOp{memory.scanned, memory.projected, shape.channels(), shape.value_width,
                             norm_.scale, norm_.epsilon, memory.gated.first(rows)});
  ops.enqueue(MatmulOp{memory.gated.first(rows), *output_, out, write});
}

void DeltaNet::commit(Backend& ops, const Batch& batch, const RecurrentCache& cache,
                      const DeltaMemory& memory, DeviceSpan<Outcome> outcomes) {
  const Recurrence pass{cache, 0, cache.layers, batch, memory.pending, {}, {}, outcomes};
  ops.enqueue(DeltaRuleOp{pass});
  ops.enqueue(UpdateConvStateOp{pass});
}

}  // namespace forerun
