// The latent attention of DeepSeek V2 and V3, with the indexer of V3.2.
#include <cmath>

#include "layers/weight_loader.h"
#include "models/latent_attention.h"

namespace forerun {
namespace {

// The adapter of one head's absorbed keys. Transposing puts DoRA's gains on the inputs, so the whole change
// of the small matrix becomes B, and A is the identity.
LoraTerm absorbed_lora(const WeightSource& stored, MlaShape shape, int head) {
  const LoraTerm& whole = stored.lora[0];
  const int first = head * (shape.plain + shape.value);
  std::vector<Bf16> rows(std::size_t{1} * shape.plain * shape.rank);
  stored.read(first, shape.plain, rows.data());
  LoraTerm term{.outputs = shape.rank,
                .inputs = shape.plain,
                .rank = shape.plain,
                .a = std::vector<Bf16>(std::size_t{1} * shape.plain * shape.plain),
                .b = std::vector<Bf16>(rows.size()),
                .first_output = head * shape.rank};
  std::vector<float> change(shape.rank);
  for (int i = 0; i < shape.plain; ++i) {
    term.a[i * shape.plain + i] = to_bf16(1);
    const float gain = whole.gains.empty() ? 1 : whole.gains[first + i];
    for (int j = 0; j < shape.rank; ++j) change[j] = (gain - 1) * to_float(rows[i * shape.rank + j]);
    for (int k = 0; k < whole.rank; ++k) {
      const float b = gain * to_float(whole.b[(first + i) * whole.rank + k]);
      for (int j = 0; j < shape.rank; ++j) change[j] += b * to_float(whole.a[k * shape.rank + j]);
    }
    for (int j = 0; j < shape.rank; ++j) term.b[j * shape.plain + i] = to_bf16(change[j]);
  }
  return term;
}

LoraTerm expanded_lora(const WeightSource& stored, MlaShape shape, int head) {
  const int first = head * (shape.plain + shape.value) + shape.plain;
  LoraTerm term = stored.lora[0].with_outputs(shape.value, [first](int output) { return first + output; });
  term.first_output = head * shape.value;
  return term;
}

std::vector<LoraTerm> lora_by_head(const WeightSource& stored, MlaShape shape,
                                   LoraTerm (*of_head)(const WeightSource&, MlaShape, int)) {
  std::vector<LoraTerm> terms;
  for (int head = 0; head < shape.heads && !stored.lora.empty(); ++head)
    terms.push_back(of_head(stored, shape, head));
  return terms;
}

// Each head's part of kv_b_proj has the rows for its keys, and then those for its values.
WeightSource absorbing(const WeightSource& stored, MlaShape shape, Precision precision) {
  const auto read = [shape, read = stored.read](int first, int count, Bf16* out) {
    std::vector<Bf16> rows(std::size_t{1} * shape.plain * shape.rank);
    for (int output = first; output < first + count; ++output) {
      if (output == first || output % shape.rank == 0)
        read(output / shape.rank * (shape.plain + shape.value), shape.plain, rows.data());
      for (int i = 0; i < shape.plain; ++i) *out++ = rows[i * shape.rank + output % shape.rank];
    }
  };
  return {.outputs = shape.rank,
          .inputs = shape.plain,
          .read = read,
          .precision = precision,
          .groups = shape.heads,
          .lora = lora_by_head(stored, shape, absorbed_lora)};
}

WeightSource expanding(const WeightSource& stored, MlaShape shape, Precision precision) {
  const auto read = [shape, read = stored.read](int first, int count, Bf16* out) {
    for (int output = first; output < first + count; ++output, out += shape.rank)
      read((output / shape.value + 1) * shape.plain + output, 1, out);
  };
  return {.outputs = shape.value,
          .inputs = shape.rank,
          .read = read,
          .precision = precision,
          .groups = shape.heads,
          .lora = lora_by_head(stored, shape, expanded_lora)};
}

class AbsorbedAttention final : public LatentAttention {
 public:
  AbsorbedAttention(WeightLoader& loader, const ModelConfig& config, const LatentConfig& own,
                    const std::string& name);

  void store(const LatentPass& pass, Matrix input) const override;
  void attend(const LatentPass& pass, Matrix input, Matrix out, Write write) const override;
  std::size_t pass_bytes() const override;

 private:
  void select_keys(const LatentPass& pass, Matrix input, Matrix narrow) const;

  MlaShape shape_;
  float scale_;
  std::unique_ptr<Weight> keys_;
  Norm key_norm_;
  std::unique_ptr<Weight> narrow_;  // null where queries have no latent vector
  Norm narrow_norm_;
  std::unique_ptr<Weight> queries_;
  std::unique_ptr<Weight> absorb_;  // by head: from a query to the latent space
  std::unique_ptr<Weight> expand_;  // and from there to a value
  std::unique_ptr<Weight> output_;
  std::unique_ptr<Weight> index_keys_;
  const float* index_scale_ = nullptr;
  const float* index_bias_ = nullptr;
  std::unique_ptr<Weight> index_queries_;
  std::unique_ptr<Weight> index_weights_;
};

AbsorbedAttention::AbsorbedAttention(WeightLoader& loader, const ModelConfig& config, const LatentConfig& own,
                                     const std::string& name)
    : shape_(own.shape),
      scale_(config.ropes[0].latent_gain / std::sqrt(static_cast<float>(shape_.plain + shape_.rotated))),
      key_norm_(loader.shifted_norm(name + "kv_a_layernorm", shape_.rank)) {
  const int hidden = config.hidden;
  const int query_width = shape_.heads * (shape_.plain + shape_.rotated);
  loader.defer(keys_, loader.linear({{name + "kv_a_proj_with_mqa", shape_.rank + shape_.rotated}}, {hidden}));
  if (own.query_rank == 0) {
    loader.defer(queries_, loader.linear({{name + "q_proj", query_width}}, {hidden}));
  } else {
    loader.defer(narrow_, loader.linear({{name + "q_a_proj", own.query_rank}}, {hidden}));
    narrow_norm_ = loader.shifted_norm(name + "q_a_layernorm", own.query_rank);
    narrow_norm_.epsilon = MlaStoreOp::kEpsilon;
    loader.defer(queries_, loader.linear({{name + "q_b_proj", query_width}}, {own.query_rank}));
  }
  const WeightSource both =
      loader.unrounded({{name + "kv_b_proj", shape_.heads * (shape_.plain + shape_.value)}}, shape_.rank);
  loader.defer(absorb_, absorbing(both, shape_, loader.precision()));
  loader.defer(expand_, expanding(both, shape_, loader.precision()));
  loader.defer(output_, loader.linear({{name + "o_proj", hidden}}, {shape_.heads * shape_.value}));
  if (shape_.index_heads == 0) return;
  loader.defer(index_keys_, loader.linear({{name + "indexer.wk", shape_.index_width}}, {hidden}));
  index_scale_ = loader.vector(name + "indexer.k_norm.weight", shape_.index_width);
  index_bias_ = loader.vector(name + "indexer.k_norm.bias", shape_.index_width);
  loader.defer(
      index_queries_,
      loader.linear({{name + "indexer.wq_b", shape_.index_heads * shape_.index_width}}, {own.query_rank}));
  loader.defer(index_weights_,
               loader.linear({{name + "indexer.weights_proj", shape_.index_heads}}, {hidden}));
}

void AbsorbedAttention::store(const LatentPass& pass, Matrix input) const {
  const LatentMemory& memory = pass.memory;
  pass.ops.enqueue(MatmulOp{input, *keys_, memory.keys.first(input.rows)});
  if (index_keys_) pass.ops.enqueue(MatmulOp{input, *index_keys_, memory.index_keys.first(input.rows)});
  MlaStoreOp rule{shape_,
                  pass.batch.rows,
                  pass.rotations,
                  memory.keys.first(input.rows),
                  key_norm_.scale,
                  key_norm_.shift,
                  memory.index_keys.first(input.rows),
                  index_scale_,
                  index_bias_,
                  pass.cells};
  if (pass.split != nullptr) {
    rule.rows = pass.split->all_rows(pass.batch);
    rule.rotations = pass.split->rotations[pass.rope];
    rule.keys = pass.split->gather(rule.keys, 0, rule.keys.cols);
    if (index_keys_) rule.index_keys = pass.split->gather(rule.index_keys, 0, rule.index_keys.cols, 1);
  }
  pass.ops.enqueue(rule);
}

void AbsorbedAttention::select_keys(const LatentPass& pass, Matrix input, Matrix narrow) const {
  const LatentMemory& memory = pass.memory;
  pass.ops.enqueue(MatmulOp{narrow, *index_queries_, memory.index_queries.first(input.rows)});
  pass.ops.enqueue(MatmulOp{input, *index_weights_, memory.index_weights.first(input.rows)});
  pass.ops.enqueue(IndexerRopeOp{shape_, pass.rotations, memory.index_queries.first(input.rows)});
  pass.ops.enqueue(IndexerTopKOp{shape_, pass.batch, memory.index_queries, memory.index_weights, pass.cells,
                                 memory.index_scores, memory.selected});
}

void AbsorbedAttention::attend(const LatentPass& pass, Matrix input, Matrix out, Write write) const {
  Backend& ops = pass.ops;
  const LatentMemory& memory = pass.memory;
  const int items = shape_.heads * input.rows;
  const Matrix narrow = narrow_ ? memory.narrow_normed.first(input.rows) : input;
  if (narrow_) {
    ops.enqueue(MatmulOp{input, *narrow_, memory.narrow.first(input.rows)});
    ops.enqueue(RmsNormOp{memory.narrow, narrow_norm_, narrow});
  }
  if (index_keys_) select_keys(pass, input, narrow);

  const Matrix projected = memory.projected.first(input.rows);
  const Matrix queries = memory.queries.first(items);
  const Matrix mixed = memory.mixed.first(items);
  const Matrix attended = memory.attended.first(input.rows);
  ops.enqueue(MatmulOp{narrow, *queries_, projected});
  ops.enqueue(MlaSplitQueryOp{shape_, pass.rotations, projected, memory.plain, queries});
  ops.enqueue(MatmulOp{memory.plain.first(items), *absorb_, queries.columns(0, shape_.rank)});
  ops.enqueue(pass.job(scale_, mixed));
  ops.enqueue(MatmulOp{mixed, *expand_, memory.values.first(items)});
  ops.enqueue(ConcatGroupsOp{memory.values, attended});
  ops.enqueue(MatmulOp{attended, *output_, out, write});
}

std::size_t AbsorbedAttention::pass_bytes() const {
  return bytes_of({&keys_, &narrow_, &queries_, &absorb_, &expand_, &output_, &index_keys_, &index_queries_,
                   &index_weights_});
}

}  // namespace

std::unique_ptr<LatentAttention> load_absorbed_attention(WeightLoader& loader, const ModelConfig& config,
                                                         const LatentConfig& own, const std::string& name) {
  return std::make_unique<AbsorbedAttention>(loader, config, own, name);
}

}  // namespace forerun
