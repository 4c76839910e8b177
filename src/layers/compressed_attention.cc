#include "layers/compressed_attention.h"

#include <cmath>

namespace forerun {

struct CompressedAttention::Buffers {
  Matrix projected;
  Matrix queries, latent_out;  // a row for each head and token
  Matrix grouped, reduced;     // a row for each output group and token
  Matrix attended;
};

// Scores the entries by their small keys, which CompressedKv makes, and selects each row's best.
struct CompressedAttention::Indexer {
  MlaShape shape;
  Linear query_up;
  Linear weights;
  Scratch<Matrix> queries, head_weights;
  Scratch<DeviceTable<float>> scores;
  Scratch<DeviceTable<int>> selected;

  Indexer(const Builder& b, const CompressedAttentionConfig& c)
      : shape(c.kv.shape),
        query_up(b, "wq_b", shape.index_heads * shape.index_head_dim, c.query_rank),
        weights(b, "weights_proj", shape.index_heads, c.norm.size),
        queries(b.f32("index queries", shape.index_heads * shape.index_head_dim)),
        head_weights(b.f32("index weights", shape.index_heads)),
        scores(declare_index_scores(b, c.kv.ratio)),
        selected(declare_selection(b, shape.index_top_k)) {}

  void select(const Forward& f, Matrix in, Matrix query_latent, Matrix rotations,
              MlaAttentionOp& attention) const {
    const Matrix own = query_up(f, query_latent, f[queries]);
    f.enqueue(IndexerRopeOp{shape, rotations, own, shape.index_head_dim - shape.rope_dim});
    attention.selected = f[selected];
    f.enqueue(IndexerTopKOp{shape, attention.batch, own, weights(f, in, f[head_weights]), attention.cells,
                            f[scores], attention.selected, attention.entries});
  }
};

namespace {

CompressedKvConfig for_heads(CompressedKvConfig config, Slice heads) {
  config.shape.heads = heads.count;
  return config;
}

}  // namespace

CompressedAttention::CompressedAttention(const Builder& b, const CompressedAttentionConfig& c)
    : groups_(b.split_heads(c.output_groups, "groups of heads (o_groups)")),
      heads_(groups_ * (c.kv.shape.heads / c.output_groups)),
      shape_(for_heads(c.kv, heads_).shape),
      epsilon_(c.norm.epsilon),
      kv_(b, for_heads(c.kv, heads_), c.norm),
      latents_(b, {"wq_a", "q_norm", "wkv"}, c.norm.size, {c.query_rank, epsilon_}, shape_.v_dim),
      query_up_(b, "wq_b", heads_ * shape_.v_dim, c.query_rank),
      indexer_(shape_.index_heads > 0 ? std::make_unique<Indexer>(b / "indexer", c) : nullptr),
      output_down_(b, "wo_a", groups_ * c.output_rank, heads_.whole * shape_.v_dim / c.output_groups,
                   {.groups = groups_.count}),
      output_up_(b, "wo_b", c.norm.size, groups_ * c.output_rank),
      buffers_(b.scratch("compressed attention", [s = shape_, groups = groups_.count,
                                                  rank = c.output_rank](const ScratchAllocator& a) {
        return Buffers{a.f32(s.heads * s.v_dim),
                       a.f32(s.key_width(), s.heads),
                       a.activations(s.key_width(), s.heads),
                       a.activations(s.heads * s.v_dim / groups, groups),
                       a.f32(rank, groups),
                       a.activations(groups * rank)};
      })) {
  b.on_load([this, b](WeightLoader& loader) { sinks_ = loader.vector(b.name("attn_sink"), heads_); });
}

CompressedAttention::~CompressedAttention() = default;

void CompressedAttention::operator()(const Forward& f, const LinearInput& input, Output out) const {
  const Matrix in = input.values;
  const Buffers& buffers = f[buffers_];
  const Matrix rotations = f.workspace.rotations[kv_.rope()];
  const Matrix latent_out = buffers.latent_out.first(shape_.heads * in.rows);
  const Matrix grouped = buffers.grouped.first(groups_.count * in.rows);
  const Matrix attended = buffers.attended.first(in.rows);

  kv_.store(f, in, latents_.project(f, input));
  if (f.only_fills_caches) return;
  const LinearInput query_latent = latents_.query_input(f, in);
  f.enqueue(WindowMlaQueryOp{shape_, rotations, query_up_(f, query_latent, buffers.projected), epsilon_,
                             buffers.queries});
  MlaAttentionOp attention = kv_.attention(f);
  attention.queries = buffers.queries.first(latent_out.rows);
  attention.scale = 1 / std::sqrt(static_cast<float>(shape_.v_dim));
  attention.sinks = sinks_;
  attention.out = latent_out;
  if (indexer_) indexer_->select(f, in, query_latent.values, rotations, attention);
  f.enqueue(attention);
  f.enqueue(InverseRopeOp{shape_, rotations, latent_out, grouped});
  f.enqueue(ConcatGroupsOp{output_down_(f, grouped, buffers.reduced), attended});
  output_up_(f, attended, out);
}

}  // namespace forerun
