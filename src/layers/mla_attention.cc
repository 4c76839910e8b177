#include "layers/mla_attention.h"

#include <cmath>

#include "base/fail.h"

namespace forerun {
namespace {

// The LoRA of one head's absorbed key projection. Transposing puts DoRA's gains on the inputs, so the whole
// change of the small matrix becomes B, and A is the identity.
LoraTerm key_up_lora(const WeightSource& stored, MlaShape shape, int head) {
  const LoraTerm& whole = stored.lora[0];
  const int first = head * (shape.nope_dim + shape.v_dim);
  std::vector<Bf16> rows(std::size_t{1} * shape.nope_dim * shape.kv_lora_rank);
  stored.read(first, shape.nope_dim, rows.data());
  LoraTerm term{.outputs = shape.kv_lora_rank,
                .inputs = shape.nope_dim,
                .rank = shape.nope_dim,
                .a = std::vector<Bf16>(std::size_t{1} * shape.nope_dim * shape.nope_dim),
                .b = std::vector<Bf16>(rows.size()),
                .first_output = head * shape.kv_lora_rank};
  std::vector<float> change(shape.kv_lora_rank);
  for (int i = 0; i < shape.nope_dim; ++i) {
    term.a[i * shape.nope_dim + i] = to_bf16(1);
    const float gain = whole.gains.empty() ? 1 : whole.gains[first + i];
    for (int j = 0; j < shape.kv_lora_rank; ++j)
      change[j] = (gain - 1) * to_float(rows[i * shape.kv_lora_rank + j]);
    for (int k = 0; k < whole.rank; ++k) {
      const float b = gain * to_float(whole.b[(first + i) * whole.rank + k]);
      for (int j = 0; j < shape.kv_lora_rank; ++j)
        change[j] += b * to_float(whole.a[k * shape.kv_lora_rank + j]);
    }
    for (int j = 0; j < shape.kv_lora_rank; ++j) term.b[j * shape.nope_dim + i] = to_bf16(change[j]);
  }
  return term;
}

LoraTerm value_up_lora(const WeightSource& stored, MlaShape shape, int head) {
  const int first = head * (shape.nope_dim + shape.v_dim) + shape.nope_dim;
  LoraTerm term = stored.lora[0].with_outputs(shape.v_dim, [first](int output) { return first + output; });
  term.first_output = head * shape.v_dim;
  return term;
}

std::vector<LoraTerm> lora_by_head(const WeightSource& stored, MlaShape shape,
                                   LoraTerm (*of_head)(const WeightSource&, MlaShape, int)) {
  std::vector<LoraTerm> terms;
  for (int head = 0; head < shape.heads && !stored.lora.empty(); ++head)
    terms.push_back(of_head(stored, shape, head));
  return terms;
}

// Each head's part of kv_b_proj has the rows for its keys (W_UK), and then those for its values (W_UV). This
// is W_UK transposed, which takes a query into the latent space.
WeightSource key_up_projection(const WeightSource& stored, MlaShape shape, Precision precision) {
  const auto read = [shape, read = stored.read](int first, int count, Bf16* out) {
    std::vector<Bf16> rows(std::size_t{1} * shape.nope_dim * shape.kv_lora_rank);
    for (int output = first; output < first + count; ++output) {
      if (output == first || output % shape.kv_lora_rank == 0)
        read(output / shape.kv_lora_rank * (shape.nope_dim + shape.v_dim), shape.nope_dim, rows.data());
      for (int i = 0; i < shape.nope_dim; ++i)
        *out++ = rows[i * shape.kv_lora_rank + output % shape.kv_lora_rank];
    }
  };
  return {.outputs = shape.kv_lora_rank,
          .inputs = shape.nope_dim,
          .read = read,
          .precision = precision,
          .groups = shape.heads,
          .lora = lora_by_head(stored, shape, key_up_lora)};
}

// W_UV, which takes attention's output from the latent space to a value.
WeightSource value_up_projection(const WeightSource& stored, MlaShape shape, Precision precision) {
  const auto read = [shape, read = stored.read](int first, int count, Bf16* out) {
    for (int output = first; output < first + count; ++output, out += shape.kv_lora_rank)
      read((output / shape.v_dim + 1) * shape.nope_dim + output, 1, out);
  };
  return {.outputs = shape.v_dim,
          .inputs = shape.kv_lora_rank,
          .read = read,
          .precision = precision,
          .groups = shape.heads,
          .lora = lora_by_head(stored, shape, value_up_lora)};
}

MlaShape with_heads(MlaShape shape, int heads) {
  shape.heads = heads;
  return shape;
}

}  // namespace

Scratch<AttentionSpace> declare_mla_space(const Builder& b, int factor) {
  return b.scratch(fmt::format("mla space {}", factor), [factor](const ScratchAllocator& a) {
    AttentionSpace space{a.sizes.rows, factor * a.sizes.length};
    space.scratch = a.arena.raw(a.stack.backend().attention_scratch_bytes({}, space));
    return space;
  });
}

Scratch<DeviceTable<int>> declare_selection(const Builder& b, int width) {
  return b.scratch(fmt::format("selected {}", width),
                   [width](const ScratchAllocator& a) { return a.arena.table<int>(a.sizes.rows, width); });
}

Scratch<DeviceTable<float>> declare_index_scores(const Builder& b, int ratio) {
  return b.scratch(fmt::format("index scores {}", ratio), [ratio](const ScratchAllocator& a) {
    const int keys = (a.sizes.length + kMaxNodes) / ratio / a.stack.options().kv_shards + 1;
    return a.arena.table<float>(a.sizes.rows, round_up(keys, kStrideUnit));
  });
}

void check_mla_support(const Builder& b, const MlaShape& shape) {
  if (b.options().int8_kv)
    fail(
        "the model has latent or sparse attention, whose cache is kept in bf16 only; leave --kv-cache-dtype "
        "out");
  b.on_load([shape](WeightLoader& loader) { loader.backend().check_mla(shape); });
}

MlaKv::MlaKv(const Builder& b, const MlaShape& shape, const Rope& rope)
    : rope_(b.rope(rope)), window_(b.window(0)), space_(declare_mla_space(b)) {
  check_mla_support(b, shape);
  const bool is_sharded = b.options().kv_shards > 1;
  const Cache& cache = b.add_to_cache<MlaCache>({shape.cell_width(), is_sharded});
  slot_ = {.cache = cache.index, .layer = cache.layers - 1, .is_sharded = is_sharded};
  b.stats().attention.push_back({.heads = {shape.heads, 1, shape.rope_dim},
                                 .window = window_,
                                 .kv = slot_,
                                 .rope_base = rope.base,
                                 .mla = shape});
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
  Matrix projected;
  // The next four have a row for each pair of a head and a token.
  Matrix query_nope;  // the part of a query that RoPE leaves alone
  Matrix queries;
  Matrix latent_out;  // attention's output, still in the latent space
  Matrix values;
  Matrix attended;
};

// DeepSeek sparse attention's indexer: scores all keys with a few small heads, and selects each row's top k.
struct MlaAttention::Indexer {
  struct Buffers {
    Matrix keys;
    Matrix queries;
    Matrix weights;
  };

  MlaShape shape;
  Linear keys;
  Linear queries;
  Linear weights;
  const float* norm_scale = nullptr;
  const float* norm_bias = nullptr;
  Scratch<DeviceTable<float>> scores;
  Scratch<Buffers> buffers;

  Indexer(const Builder& b, const MlaConfig& c)
      : shape(c.shape),
        keys(b, "wk", shape.index_head_dim, c.hidden),
        queries(b, "wq_b", shape.index_heads * shape.index_head_dim, c.query_rank),
        weights(b, "weights_proj", shape.index_heads, c.hidden),
        scores(declare_index_scores(b, 1)),
        buffers(b.scratch("indexer", [s = shape](const ScratchAllocator& a) {
          return Buffers{a.f32(s.index_head_dim), a.f32(s.index_heads * s.index_head_dim),
                         a.f32(s.index_heads)};
        })) {
    b.on_load([this, b](WeightLoader& loader) {
      norm_scale = loader.vector(b.name("k_norm.weight"), shape.index_head_dim);
      norm_bias = loader.vector(b.name("k_norm.bias"), shape.index_head_dim);
    });
  }

  void select(const Forward& f, Matrix in, Matrix query_latent, const MlaKv& kv,
              DeviceTable<int> selected) const {
    const Buffers& own = f[buffers];
    const Matrix index_queries = queries(f, query_latent, own.queries);
    weights(f, in, own.weights);
    f.enqueue(IndexerRopeOp{shape, f.workspace.rotations[kv.rope()], index_queries});
    const IndexerTopKOp top_k{shape,       f.attended_batch(), own.queries, own.weights,
                              kv.cells(f), f[scores],          selected};
    kv.is_sharded() ? f.workspace.sharded->select(top_k, f.in_shard(), f.caches.shard) : f.enqueue(top_k);
  }
};

MlaAttention::MlaAttention(const Builder& b, const MlaConfig& c)
    : heads_(b.split_heads(c.shape.heads)),
      shape_(with_heads(c.shape, heads_.count)),
      scale_(c.rope.mla_score_scale / std::sqrt(static_cast<float>(shape_.nope_dim + shape_.rope_dim))),
      kv_(b, shape_, c.rope),
      latents_(b, {"q_a_proj", "q_a_layernorm", "kv_a_proj_with_mqa"}, c.hidden,
               {c.query_rank, MlaStoreOp::kEpsilon}, shape_.kv_lora_rank + shape_.rope_dim),
      queries_(b, c.query_rank > 0 ? "q_b_proj" : "q_proj", heads_ * (shape_.nope_dim + shape_.rope_dim),
               c.query_rank > 0 ? c.query_rank : c.hidden),
      output_(b, "o_proj", c.hidden, heads_ * shape_.v_dim),
      indexer_(shape_.index_heads > 0 ? std::make_unique<Indexer>(b / "indexer", c) : nullptr),
      buffers_(b.scratch("mla", [s = shape_](const ScratchAllocator& a) {
        return Buffers{a.f32(s.heads * (s.nope_dim + s.rope_dim)),
                       a.activations(s.nope_dim, s.heads),
                       a.f32(s.key_width(), s.heads),
                       a.activations(s.kv_lora_rank, s.heads),
                       a.f32(s.v_dim, s.heads),
                       a.activations(s.heads * s.v_dim)};
      })) {
  if (const int top_k = indexer_ ? shape_.index_top_k : c.reused_top_k; top_k > 0)
    selected_ = declare_selection(b, top_k);
  if (c.reused_top_k > 0) b.reads_previous_layer();
  b.count_dense(key_up_, std::int64_t{shape_.heads} * shape_.nope_dim * shape_.kv_lora_rank);
  b.count_dense(value_up_, std::int64_t{shape_.heads} * shape_.v_dim * shape_.kv_lora_rank);
  b.on_load([this, b](WeightLoader& loader) {
    kv_norm_ = read_norm(loader, b.name("kv_a_layernorm."), {shape_.kv_lora_rank, MlaStoreOp::kEpsilon});
    const WeightSource both =
        read_linear(loader, b.name(""), {{"kv_b_proj", heads_ * (shape_.nope_dim + shape_.v_dim)}},
                    shape_.kv_lora_rank, {.stays_bf16 = true});
    loader.pack_later(key_up_, key_up_projection(both, shape_, loader.precision()));
    loader.pack_later(value_up_, value_up_projection(both, shape_, loader.precision()));
  });
}

MlaAttention::~MlaAttention() = default;

// Computes the latent vectors, and returns the op that stores the keys.
MlaStoreOp MlaAttention::project_down(const Forward& f, const LinearInput& in) const {
  MlaStoreOp store{.shape = shape_,
                   .rows = kv_.is_sharded() ? f.in_shard().batch.rows : f.batch.rows,
                   .rotations = f.workspace.rotations[kv_.rope()],
                   .keys = latents_.project(f, in),
                   .scale = kv_norm_.scale,
                   .shift = kv_norm_.shift,
                   .cells = kv_.cells(f)};
  if (indexer_) {
    store.index_keys = indexer_->keys(f, in.values, f[indexer_->buffers].keys);
    store.index_scale = indexer_->norm_scale;
    store.index_bias = indexer_->norm_bias;
  }
  if (const ContextParallel* context = f.context()) {
    store.rows = context->all_rows(f.batch);
    store.rotations = context->rotations[kv_.rope()];
    store.keys = context->gather(store.keys, 0, store.keys.cols);
    if (indexer_) store.index_keys = context->gather(store.index_keys, 0, store.index_keys.cols, 1);
  }
  return store;
}

void MlaAttention::store_kv(const Forward& f, Matrix in) const { f.enqueue(project_down(f, in)); }

void MlaAttention::operator()(const Forward& f, const LinearInput& input, Output out) const {
  const Matrix in = input.values;
  const Buffers& buffers = f[buffers_];
  const int head_rows = shape_.heads * in.rows;
  const Matrix queries = buffers.queries.first(head_rows);
  const Matrix latent_out = buffers.latent_out.first(head_rows);
  const Matrix attended = buffers.attended.first(in.rows);

  const MlaStoreOp store = project_down(f, input);
  if (f.only_fills_caches) return f.enqueue(store);
  const LinearInput query_input = latents_.query_input(f, in);
  const MlaSplitQueryOp split{shape_, f.workspace.rotations[kv_.rope()],
                              queries_(f, query_input, buffers.projected), buffers.query_nope, queries};
  if (split.runs_in_warps()) {
    f.enqueue(store);
    f.enqueue(split);
  } else {
    f.enqueue(MlaPrepareOp{store, split});
  }
  MlaAttentionOp attention = kv_.attention(f, queries, scale_, latent_out);
  if (selected_) attention.selected = f[*selected_];
  if (indexer_) indexer_->select(f, in, query_input.values, kv_, attention.selected);
  f.enqueue(MatmulOp{buffers.query_nope.first(head_rows), *key_up_, queries.columns(0, shape_.kv_lora_rank)});
  kv_.is_sharded() ? f.workspace.sharded->attend(attention, f.in_shard()) : f.enqueue(attention);
  f.enqueue(MatmulOp{latent_out, *value_up_, buffers.values.first(head_rows)});
  f.enqueue(ConcatGroupsOp{buffers.values, attended});
  output_(f, attended, out);
}

}  // namespace forerun
