#include "layers/sparse_gqa_attention.h"

#include <bit>
#include <cmath>

namespace forerun {

SparseGqaAttention::SparseGqaAttention(const Builder& b, const SparseGqaConfig& c)
    : query_heads_(b.split_heads(c.gqa.heads.queries)),
      kv_heads_(b.split_kv_heads(c.gqa.heads.kv)),
      shape_{.heads = query_heads_.count / kv_heads_.count,
             .kv_lora_rank = c.gqa.heads.head_dim,
             .rope_dim = c.gqa.heads.head_dim,
             .v_dim = c.gqa.heads.head_dim,
             .index_top_k = c.budget},
      index_shape_{.kv_lora_rank = c.index_head_dim,
                   .index_heads = c.index_heads,
                   .index_head_dim = c.index_head_dim,
                   .index_top_k = c.budget / c.ratio},
      entries_{std::countr_zero(static_cast<unsigned>(c.ratio))},
      rope_(c.gqa.rope),
      qkv_(b,
           {{"q_proj", query_heads_ * (2 * shape_.v_dim)},
            {"k_proj", kv_heads_ * shape_.v_dim},
            {"v_proj", kv_heads_ * shape_.v_dim}},
           c.gqa.hidden, {.bias = c.gqa.qkv_bias}),
      index_qk_(b, "indexer.index_qk_proj", (c.index_heads + 1) * c.index_head_dim, c.gqa.hidden),
      output_(b, "o_proj", c.gqa.hidden, query_heads_ * shape_.v_dim, {.bias = c.gqa.output_bias}),
      buffers_(b.scratch(
          "sparse gqa",
          [s = shape_, c, heads = query_heads_.count, kv = kv_heads_.count](const ScratchAllocator& a) {
            return Buffers{
                a.f32(2 * (heads + kv) * s.v_dim),       a.f32((c.index_heads + 1) * c.index_head_dim),
                a.f32(c.index_heads * c.index_head_dim), a.f32(s.key_width(), heads),
                a.activations(s.v_dim, heads),           a.activations(heads * s.v_dim)};
          })),
      scores_(declare_index_scores(b, c.ratio)),
      selected_(declare_selection(b, c.budget)) {
  if (const int cp = b.options().layout.cp; cp > 1)
    b.refuse_layout(fmt::format("--cp is {}, but the indexer pools its tokens in order", cp));
  if (b.options().kv_shards > 1)
    b.refuse_layout("--dcp cannot shard this model's KV: its indexer pools neighbouring tokens");
  rope_.frequencies.resize(c.gqa.rotary_dim / 2);
  for (int head = 0; head < kv_heads_.count; ++head) kv_.emplace_back(b, shape_, rope_);
  check_mla_support(b, index_shape_);
  const Cache& cache = b.add_to_cache<MlaCache>({index_shape_.cell_width()});
  index_location_ = {cache.index, cache.layers - 1};
  b.on_load([this, b, norm = c.gqa.qk_norm.value_or(NormConfig{})](WeightLoader& loader) {
    load_norms(loader, b, norm);
  });
}

void SparseGqaAttention::load_norms(WeightLoader& loader, const Builder& b, const NormConfig& norm) {
  const auto read = [&](const char* module, int width) {
    return HeadRotary{width, 2 * static_cast<int>(rope_.frequencies.size()),
                      read_norm(loader, b.name(module), {width, norm.epsilon, norm.offset}).scale,
                      norm.epsilon};
  };
  const int width = index_shape_.index_head_dim;
  query_rotary_ = read("q_norm.", shape_.v_dim);
  key_rotary_ = read("k_norm.", shape_.v_dim);
  index_rotary_ = read("indexer.q_layernorm.", width);
  pooling_ = {.width = width,
              .scale = read("indexer.k_layernorm.", width).scale,
              .first_out = index_shape_.key_width(),
              .rotated_out = index_shape_.key_width()};
  index_weights_ = {.data = loader.upload(std::vector(index_shape_.index_heads, 1.0F)).data};
}

HeadRotary SparseGqaAttention::with_rotations(const Forward& f, HeadRotary rotary) const {
  rotary.rotations = f.workspace.rotations[kv_[0].rope()];
  return rotary;
}

DeviceTable<Bf16> SparseGqaAttention::index_cells(const Forward& f) const {
  return f.caches.kv[index_location_.cache].cells(index_location_.layer);
}

// It also leaves the projections in the buffers.
void SparseGqaAttention::store_kv(const Forward& f, Matrix in) const {
  const Buffers& buffers = f[buffers_];
  const Matrix projected = qkv_(f, in, buffers.projected);
  for (int head = 0; head < kv_heads_.count; ++head) {
    const int key = (2 * query_heads_.count + head) * shape_.v_dim;
    f.enqueue(SparseStoreKvOp{f.batch.rows, projected, key, key + kv_heads_.count * shape_.v_dim,
                              with_rotations(f, key_rotary_), shape_.rope_offset(), kv_[head].cells(f)});
  }
  f.enqueue(StoreCellsOp{f.batch.rows, index_qk_(f, in, buffers.index_projected), buffers.index_queries.cols,
                         pooling_.width, index_cells(f)});
  f.enqueue(CompressOp{.batch = f.batch,
                       .entries = entries_,
                       .inputs = index_cells(f),
                       .compressors = {pooling_},
                       .count = 1,
                       .epsilon = key_rotary_.epsilon,
                       .frequencies = f.stack.rope_frequencies(kv_[0].rope()),
                       .magnitude = rope_.magnitude,
                       .interleaved_rope = false,
                       .pooled = buffers.index_queries,
                       .cells = index_cells(f)});
}

DeviceTable<int> SparseGqaAttention::select(const Forward& f, int rows) const {
  const Buffers& buffers = f[buffers_];
  f.enqueue(SparseQueryOp{buffers.index_projected.first(rows), index_shape_.index_heads, pooling_.width,
                          with_rotations(f, index_rotary_), 0, buffers.index_queries});
  f.enqueue(IndexerTopKOp{index_shape_, f.batch, buffers.index_queries, index_weights_, index_cells(f),
                          f[scores_], f[selected_], entries_});
  return f[selected_];
}

void SparseGqaAttention::operator()(const Forward& f, const LinearInput& in, Output out) const {
  const Buffers& buffers = f[buffers_];
  const Matrix projected = buffers.projected.first(in.rows());
  const Matrix attended = buffers.attended.first(in.rows());
  const int group_rows = shape_.heads * in.rows();

  store_kv(f, in.computed(f));
  if (f.only_fills_caches) return;
  const DeviceTable<int> selected = select(f, in.rows());
  f.enqueue(SparseQueryOp{projected, query_heads_.count, 2 * shape_.v_dim, with_rotations(f, query_rotary_),
                          shape_.rope_offset(), buffers.queries});
  for (int head = 0; head < kv_heads_.count; ++head) {
    MlaAttentionOp attention =
        kv_[head].attention(f, buffers.queries.from(head * group_rows).first(group_rows),
                            1 / std::sqrt(static_cast<float>(shape_.v_dim)),
                            buffers.mixed.from(head * group_rows).first(group_rows));
    attention.selected = selected;
    attention.entries = entries_;
    f.enqueue(attention);
  }
  f.enqueue(GateHeadsOp{buffers.mixed.first(kv_heads_.count * group_rows), projected, attended});
  output_(f, attended, out);
}

}  // namespace forerun
