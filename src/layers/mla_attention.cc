#include "layers/mla_attention.h"

#include <cmath>

#include "base/fail.h"

namespace forerun {
namespace {

// The LoRA of one head's absorbed key projection. Transposing puts DoRA's gains on the inputs, so the whole
// change of the small matrix becomes B, and A is the identity.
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

// Each head's part of kv_b_proj has the rows for its keys, and then those for its values. This transposes
// the former, and expanding() takes the latter.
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

MlaShape with_heads(MlaShape shape, int heads) {
  shape.heads = heads;
  return shape;
}

}  // namespace

MlaKv::MlaKv(const Builder& b, const MlaShape& shape, const Rope& rope, int window)
    : rope_(b.rope(rope)),
      window_(b.window(window)),
      space_(b.scratch("mla space", [](const ScratchAllocator& a) {
        AttentionSpace space{a.sizes.rows, a.sizes.length};
        space.scratch = a.arena.raw(a.stack.backend().attention_scratch_bytes({}, space));
        return space;
      })) {
  if (b.options().int8_kv)
    fail("the model has latent attention, whose cache is kept in bf16 only; leave --kv-cache-dtype out");
  const Cache& cache = b.add_to_cache<MlaCache>({shape.cell_width()});
  slot_ = {cache.index, cache.layers - 1};
  b.stats().attention.push_back({.heads = {shape.heads, 1, shape.rotated},
                                 .window = window_,
                                 .kv = slot_,
                                 .rope_base = rope.base,
                                 .mla = shape});
  b.on_load([shape](WeightLoader& loader) { loader.backend().check_mla(shape); });
}

MlaAttentionOp MlaKv::attention(const Forward& f, Matrix queries, float scale, Matrix out) const {
  return {.batch = f.attended_batch(),
          .cells = cells(f),
          .queries = queries,
          .scale = scale,
          .out = out,
          .window = window_,
          .scratch = f[space_].scratch,
          .max_length = f[space_].max_length};
}

struct MlaAttention::Buffers {
  Matrix keys;
  Matrix projected;
  // These four have a row for each head and row.
  Matrix plain;
  Matrix queries;
  Matrix mixed;
  Matrix values;
  Matrix attended;
};

struct MlaAttention::LowRankQuery {
  Linear down;
  RmsNorm norm;
  Scratch<Matrix> latent;
  Scratch<Matrix> normed;  // the norm's own buffer might be the layer's input

  LowRankQuery(const Builder& b, const MlaConfig& c)
      : down(b, "q_a_proj", c.query_rank, c.hidden),
        norm(b / "q_a_layernorm", {c.query_rank, MlaStoreOp::kEpsilon}),
        latent(b.f32("query latent", c.query_rank)),
        normed(b.activations("query latent", c.query_rank)) {}

  Matrix operator()(const Forward& f, Matrix in) const {
    const Matrix out = f[normed].first(in.rows);
    f.enqueue(RmsNormOp{down(f, in, f[latent]), norm.weights(), out});
    return out;
  }
};

// Scores all keys with a few small heads, and keeps each row's best for attention.
struct MlaAttention::Indexer {
  struct Buffers {
    Matrix keys;
    Matrix queries;
    Matrix weights;
    DeviceTable<float> scores;
    DeviceTable<int> selected;
  };

  MlaShape shape;
  Linear keys;
  Linear queries;
  Linear weights;
  const float* norm_scale = nullptr;
  const float* norm_bias = nullptr;
  Scratch<Buffers> buffers;

  Indexer(const Builder& b, const MlaConfig& c)
      : shape(c.shape),
        keys(b, "wk", shape.index_width, c.hidden),
        queries(b, "wq_b", shape.index_heads * shape.index_width, c.query_rank),
        weights(b, "weights_proj", shape.index_heads, c.hidden),
        buffers(b.scratch("indexer", [s = shape](const ScratchAllocator& a) {
          return Buffers{
              a.f32(s.index_width), a.f32(s.index_heads * s.index_width), a.f32(s.index_heads),
              a.arena.table<float>(a.sizes.rows, round_up(a.sizes.length + kMaxNodes, kStrideUnit)),
              a.arena.table<int>(a.sizes.rows, s.index_top)};
        })) {
    b.on_load([this, b](WeightLoader& loader) {
      norm_scale = loader.vector(b.name("k_norm.weight"), shape.index_width);
      norm_bias = loader.vector(b.name("k_norm.bias"), shape.index_width);
    });
  }

  DeviceTable<int> select(const Forward& f, Matrix in, Matrix query_latent, const MlaKv& kv) const {
    const Buffers& own = f[buffers];
    const Matrix index_queries = queries(f, query_latent, own.queries);
    weights(f, in, own.weights);
    f.enqueue(IndexerRopeOp{shape, f.workspace.rotations[kv.rope()], index_queries});
    f.enqueue(IndexerTopKOp{shape, f.attended_batch(), own.queries, own.weights, kv.cells(f), own.scores,
                            own.selected});
    return own.selected;
  }
};

MlaAttention::MlaAttention(const Builder& b, const MlaConfig& c)
    : heads_(b.split_heads(c.shape.heads)),
      shape_(with_heads(c.shape, heads_.count)),
      scale_(c.rope.latent_gain / std::sqrt(static_cast<float>(shape_.plain + shape_.rotated))),
      kv_(b, shape_, c.rope, 0),
      kv_down_(b, "kv_a_proj_with_mqa", shape_.rank + shape_.rotated, c.hidden),
      kv_norm_(b / "kv_a_layernorm", {shape_.rank, MlaStoreOp::kEpsilon}),
      query_down_(c.query_rank > 0 ? std::make_unique<LowRankQuery>(b, c) : nullptr),
      queries_(b, query_down_ ? "q_b_proj" : "q_proj", heads_ * (shape_.plain + shape_.rotated),
               query_down_ ? c.query_rank : c.hidden),
      output_(b, "o_proj", c.hidden, heads_ * shape_.value),
      indexer_(shape_.index_heads > 0 ? std::make_unique<Indexer>(b / "indexer", c) : nullptr),
      buffers_(b.scratch("mla", [s = shape_](const ScratchAllocator& a) {
        return Buffers{a.f32(s.rank + s.rotated),       a.f32(s.heads * (s.plain + s.rotated)),
                       a.activations(s.plain, s.heads), a.f32(s.key_width(), s.heads),
                       a.activations(s.rank, s.heads),  a.f32(s.value, s.heads),
                       a.activations(s.heads * s.value)};
      })) {
  b.count_dense(absorb_, std::int64_t{shape_.heads} * shape_.plain * shape_.rank);
  b.count_dense(expand_, std::int64_t{shape_.heads} * shape_.value * shape_.rank);
  b.on_load([this, b](WeightLoader& loader) {
    const WeightSource both =
        read_linear(loader, b.name(""), {{"kv_b_proj", heads_ * (shape_.plain + shape_.value)}}, shape_.rank,
                    {.stays_bf16 = true});
    loader.pack_later(absorb_, absorbing(both, shape_, loader.precision()));
    loader.pack_later(expand_, expanding(both, shape_, loader.precision()));
  });
}

MlaAttention::~MlaAttention() = default;

void MlaAttention::store_kv(const Forward& f, Matrix in) const {
  MlaStoreOp store{.shape = shape_,
                   .rows = f.batch.rows,
                   .rotations = f.workspace.rotations[kv_.rope()],
                   .keys = kv_down_(f, in, f[buffers_].keys),
                   .scale = kv_norm_.weights().scale,
                   .shift = kv_norm_.weights().shift,
                   .cells = kv_.cells(f)};
  if (indexer_) {
    store.index_keys = indexer_->keys(f, in, f[indexer_->buffers].keys);
    store.index_scale = indexer_->norm_scale;
    store.index_bias = indexer_->norm_bias;
  }
  if (const ContextParallel* context = f.context()) {
    store.rows = context->all_rows(f.batch);
    store.rotations = context->rotations[kv_.rope()];
    store.keys = context->gather(store.keys, 0, store.keys.cols);
    if (indexer_) store.index_keys = context->gather(store.index_keys, 0, store.index_keys.cols, 1);
  }
  f.enqueue(store);
}

void MlaAttention::operator()(const Forward& f, Matrix in, Output out) const {
  const Buffers& buffers = f[buffers_];
  const int head_rows = shape_.heads * in.rows;
  const Matrix queries = buffers.queries.first(head_rows);
  const Matrix mixed = buffers.mixed.first(head_rows);
  const Matrix attended = buffers.attended.first(in.rows);

  store_kv(f, in);
  const Matrix query_input = query_down_ ? (*query_down_)(f, in) : in;
  MlaAttentionOp attention = kv_.attention(f, queries, scale_, mixed);
  if (indexer_) attention.selected = indexer_->select(f, in, query_input, kv_);
  const Matrix projected = queries_(f, query_input, buffers.projected);
  f.enqueue(MlaSplitQueryOp{shape_, f.workspace.rotations[kv_.rope()], projected, buffers.plain, queries});
  f.enqueue(MatmulOp{buffers.plain.first(head_rows), *absorb_, queries.columns(0, shape_.rank)});
  f.enqueue(attention);
  f.enqueue(MatmulOp{mixed, *expand_, buffers.values.first(head_rows)});
  f.enqueue(ConcatGroupsOp{buffers.values, attended});
  output_(f, attended, out);
}

}  // namespace forerun
