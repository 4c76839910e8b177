#include "layers/gqa_attention.h"

#include <cmath>

namespace forerun {
namespace {

// The kernels' RoPE pairs element i of a head with i + head_dim / 2. Partial and interleaved RoPE are reduced
// to this form by permuting q and k identically, which changes no score.
struct HeadOrder {
  int width;
  int rotated;
  bool is_interleaved;

  explicit HeadOrder(const GqaConfig& c)
      : width(c.heads.head_dim),
        rotated(c.rotary_dim > 0 ? c.rotary_dim : width),
        is_interleaved(c.interleaved_rope) {}

  int stored(int element) const {
    const int pair = element % (width / 2);
    const int half = element / (width / 2);
    if (is_interleaved) return 2 * pair + half;
    return pair < rotated / 2 ? half * rotated / 2 + pair : rotated / 2 + half * (width - rotated) / 2 + pair;
  }

  // For a projection whose heads lie `stride` rows apart.
  RowOrder rows(int stride) const {
    if (rotated == width && stride == width && !is_interleaved) return {};
    return [*this, stride](int row) { return row / width * stride + stored(row % width); };
  }
};

int fused_rows(const GqaConfig& c) { return (c.heads.queries + 2 * c.heads.kv) * c.heads.head_dim; }

std::vector<LinearPart> kv_parts(const GqaConfig& c, Slice kv_heads) {
  const Slice outputs = kv_heads * c.heads.head_dim;
  if (!c.names.fused.empty()) {
    const int first = c.heads.queries * c.heads.head_dim;
    return {
        LinearPart::within(c.names.fused, outputs, first, fused_rows(c), HeadOrder(c).rows(c.heads.head_dim)),
        LinearPart::within(c.names.fused, outputs, first + outputs.whole, fused_rows(c))};
  }
  return {{c.names.key, outputs, outputs.whole, HeadOrder(c).rows(c.heads.head_dim)},
          {c.keys_are_values ? c.names.key : c.names.value, outputs}};
}

// Queries, keys, values and output gates, in that order.
std::vector<LinearPart> qkv_parts(const GqaConfig& c, Slice query_heads, Slice kv_heads) {
  const int width = c.heads.head_dim;
  const Slice queries = query_heads * width;
  const int per_head = c.has_output_gate ? 2 : 1;
  std::vector<LinearPart> parts{
      {c.names.query, queries, per_head * queries.whole, HeadOrder(c).rows(per_head * width)}};
  if (!c.names.fused.empty())
    parts[0] = LinearPart::within(c.names.fused, queries, 0, fused_rows(c), parts[0].stored_row);
  if (!c.shared_kv) std::ranges::move(kv_parts(c, kv_heads), std::back_inserter(parts));
  if (c.has_output_gate)
    parts.push_back({c.names.query, queries, 2 * queries.whole,
                     [width](int row) { return row + (row / width + 1) * width; }});
  return parts;
}

LinearOptions qkv_options(const GqaConfig& c) {
  return {.bias = c.qkv_bias, .input_parts = std::vector(c.input_vectors, c.hidden)};
}

std::unique_ptr<GroupRmsNorm> norm_of_all_heads(const Builder& b, const GqaConfig& c, Slice heads) {
  if (!c.norms_all_heads || !c.qk_norm) return nullptr;
  const Slice own = heads * c.heads.head_dim;
  return std::make_unique<GroupRmsNorm>(
      b, GroupNormConfig{{own.whole, c.qk_norm->epsilon}, 1, own, HeadOrder(c).rows(c.heads.head_dim)});
}

// A sliding window is small, so it is never sharded.
KvLocation declare_kv(const Builder& b, Heads heads, const GqaConfig& c) {
  const BuildOptions& options = b.options();
  const bool expires = c.window > 0 && c.window < options.expire_windows_below;
  const bool is_sharded = options.kv_shards > 1 && !expires;
  if (const int tp = options.layout.tp; is_sharded && tp > 1 && tp % (c.heads.kv * options.kv_shards) != 0)
    b.refuse_layout(
        fmt::format("--dcp {} needs as many ranks with the same KV head, and --tp {} has {} for each of "
                    "the model's {}",
                    options.kv_shards, tp, std::max(tp / c.heads.kv, 1), c.heads.kv));
  if (is_sharded && c.has_sinks && options.layout.tp > 1)
    b.refuse_layout("--dcp works on a model with attention sinks only without --tp");
  const Cache& cache = b.add_to_cache<PagedKvCache>({heads, expires, is_sharded});
  return {cache.index, cache.layers - 1, expires, is_sharded};
}

}  // namespace

GqaAttention::GqaAttention(const Builder& b, const GqaConfig& c)
    : query_heads_(b.split_heads(c.heads.queries)),
      kv_heads_(b.split_kv_heads(c.heads.kv)),
      heads_{.queries = query_heads_.count,
             .kv = kv_heads_.count,
             .head_dim = c.heads.head_dim,
             .is_int8 = b.options().int8_kv},
      window_(b.window(c.window)),
      rope_(b.rope(c.rope)),
      owns_kv_(!c.shared_kv),
      has_output_gate_(c.has_output_gate),
      sees_whole_images_(c.sees_whole_images),
      kv_(c.shared_kv ? *c.shared_kv : declare_kv(b, heads_, c)),
      qkv_(b, qkv_parts(c, query_heads_, kv_heads_), c.input_vectors * c.hidden, qkv_options(c)),
      output_(b, c.names.output, c.hidden, query_heads_ * heads_.head_dim, {.bias = c.output_bias}),
      all_queries_norm_(norm_of_all_heads(b / c.names.query_norm, c, query_heads_)),
      all_keys_norm_(norm_of_all_heads(b / c.names.key_norm, c, kv_heads_)),
      temperature_beta_(c.temperature_beta),
      temperature_period_(c.temperature_period),
      buffers_(b.scratch("gqa", make_buffers)),
      attended_(b.activations("attended", heads_.queries * heads_.head_dim)) {
  if (b.needs_store_kv())
    kv_alone_ = std::make_unique<Linear>(b.uncounted(), kv_parts(c, kv_heads_), c.input_vectors * c.hidden,
                                         qkv_options(c));
  b.stats().attention.push_back(
      {.heads = heads_,
       .window = window_,
       .kv = kv_,
       .owns_kv = owns_kv_,
       .has_qk_norm = c.qk_norm.has_value(),
       .projected_width = ((has_output_gate_ ? 2 : 1) * heads_.queries + 2 * heads_.kv) * heads_.head_dim,
       .rope_base = c.rope.base});
  b.on_load([this, c, prefix = b.name("")](WeightLoader& loader) { load_vectors(loader, prefix, c); });
}

// No matmul reads these buffers, so all layers share one set, sized for the widest.
GqaAttention::Buffers GqaAttention::make_buffers(const ScratchAllocator& allocator) {
  const Backend& backend = allocator.stack.backend();
  AttentionSpace space{.max_rows = allocator.sizes.rows, .max_length = allocator.sizes.length};
  int projected = 0;
  int queries = 0;
  std::size_t scratch_bytes = 0;
  for (const AttentionStats& layer : allocator.stack.stats().attention) {
    if (layer.mla) continue;
    Heads heads = layer.heads;
    heads.stride = backend.head_stride(heads);
    projected = std::max(projected, layer.projected_width);
    queries = std::max(queries, heads.queries * heads.stride);
    if (const BuildOptions& options = allocator.stack.options();
        layer.kv.is_sharded && options.layout.tp > 1) {
      heads.queries *= options.kv_shards;  // it attends for the heads of all those ranks
      backend.head_stride(heads);
    }
    scratch_bytes = std::max(scratch_bytes, backend.attention_scratch_bytes(heads, space));
  }
  space.scratch = allocator.arena.raw(scratch_bytes);
  return {allocator.f32(projected), allocator.arena.matrix(backend.traits().queries, space.max_rows, queries),
          space};
}

void GqaAttention::load_vectors(WeightLoader& loader, const std::string& prefix, const GqaConfig& c) {
  heads_.stride = loader.backend().head_stride(heads_);
  if (c.has_sinks) sinks_ = loader.vector(prefix + "sinks", query_heads_);
  for (const char* unused : {"k_", "v_"}) {
    if (!owns_kv_) loader.tensors().ignore(prefix + unused);
  }
  if (!c.qk_norm || c.norms_all_heads) return;
  const NormConfig norm = *c.qk_norm;
  const auto head_norm = [&](const std::string& module, float gain) {
    const std::vector<float> stored = loader.floats(prefix + module + ".weight", heads_.head_dim);
    std::vector<float> scale(heads_.head_dim);
    for (int i = 0; i < heads_.head_dim; ++i)
      scale[i] = (stored[HeadOrder(c).stored(i)] + norm.offset) * gain;
    return Norm{loader.upload(scale).data, norm.epsilon};
  };
  // The kernels always divide scores by sqrt(head_dim), which this gain can undo.
  query_norm_ =
      head_norm(c.names.query_norm, c.scales_scores ? 1 : std::sqrt(static_cast<float>(heads_.head_dim)));
  if (owns_kv_) key_norm_ = head_norm(c.names.key_norm, 1);
  if (c.norms_values) value_norm_ = {loader.upload(std::vector(heads_.head_dim, 1.0F)).data, norm.epsilon};
}

KvLayer GqaAttention::cache(const Forward& f) const {
  return {f.caches.kv[kv_.cache].layer(kv_.layer).data, heads_, window_, sinks_};
}

void GqaAttention::operator()(const Forward& f, const LinearInput& in, Output out) const {
  const auto in_own_blocks = [&](Batch batch) { return kv_.expires ? f.in_window_blocks(batch) : batch; };
  const Buffers& buffers = f[buffers_];
  const Matrix queries = buffers.queries.first(in.rows());
  const Matrix attended = f[attended_].first(in.rows());
  KvLayer stored = cache(f);
  if (!owns_kv_) stored.heads.kv = 0;  // the op then only rotates the queries

  const Matrix projected = qkv_(f, in, buffers.projected.columns(0, qkv_.cols()));
  if (all_queries_norm_) {
    (*all_queries_norm_)(f, projected, projected);
    (*all_keys_norm_)(f, projected, projected, attended.cols);
  }
  if (temperature_beta_ != 0)
    f.enqueue(ScaleQueriesOp{f.batch.rows, temperature_beta_, temperature_period_,
                             projected.columns(0, attended.cols)});
  f.enqueue(RopeAndStoreKvOp{projected, rotary(f.workspace.rotations[rope_]), stored,
                             kv_.is_sharded ? f.in_shard().batch : in_own_blocks(f.batch), queries});
  if (const ContextParallel* context = f.context(); context != nullptr && owns_kv_) {
    stored.heads.queries = 0;
    const Matrix all_kv = context->gather(projected, attended.cols, 2 * heads_.kv * heads_.head_dim);
    f.enqueue(RopeAndStoreKvOp{
        all_kv, rotary(context->rotations[rope_]), stored, {.rows = context->all_rows(f.batch)}});
  }
  if (f.only_fills_caches) return;
  const Batch* widened = kv_.expires ? f.windowed_whole_images : f.whole_images;
  const bool is_widened = sees_whole_images_ && widened != nullptr;
  const AttentionOp attention{queries, cache(f), is_widened ? *widened : in_own_blocks(f.attended_batch()),
                              buffers.space, attended};
  if (kv_.is_sharded) {
    f.workspace.sharded->attend(attention, f.workspace.sharded->view(f.batch, f.caches, is_widened));
  } else {
    f.enqueue(attention);
  }
  if (has_output_gate_) f.enqueue(SigmoidGateOp{attended, projected, projected.cols - attended.cols, 1});
  output_(f, attended, out);
}

void GqaAttention::store_kv(const Forward& f, Matrix in) const {
  const Buffers& buffers = f[buffers_];
  KvLayer stored = cache(f);
  stored.heads.queries = 0;
  const Matrix projected = (*kv_alone_)(f, in, buffers.projected.columns(0, kv_alone_->cols()));
  f.enqueue(
      RopeAndStoreKvOp{projected, rotary(f.workspace.rotations[rope_]), stored, f.batch, buffers.queries});
}

}  // namespace forerun
