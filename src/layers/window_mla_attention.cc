#include "layers/window_mla_attention.h"

#include <cmath>

namespace forerun {

struct WindowMlaAttention::Buffers {
  Matrix keys;
  Matrix projected;
  Matrix queries, latent_out;  // a row for each head and token
  Matrix grouped, reduced;     // a row for each output group and token
  Matrix attended;
};

WindowMlaAttention::WindowMlaAttention(const Builder& b, const WindowMlaConfig& c, const NormConfig& norm,
                                       const Rope& rope, int window)
    : shape_(c.shape),
      kv_(b, shape_, rope, window),
      kv_down_(b, "wkv", shape_.v_dim, norm.size),
      query_down_(b, "wq_a", "q_norm", norm.size, {c.query_rank, norm.epsilon}),
      query_up_(b, "wq_b", shape_.heads * shape_.v_dim, c.query_rank),
      output_down_(b, "wo_a", c.output_groups * c.output_rank, shape_.heads * shape_.v_dim / c.output_groups,
                   {.groups = c.output_groups}),
      output_up_(b, "wo_b", norm.size, c.output_groups * c.output_rank),
      buffers_(b.scratch("window mla", [c, s = shape_](const ScratchAllocator& a) {
        return Buffers{a.f32(s.v_dim),
                       a.f32(s.heads * s.v_dim),
                       a.f32(s.key_width(), s.heads),
                       a.activations(s.key_width(), s.heads),
                       a.activations(s.heads * s.v_dim / c.output_groups, c.output_groups),
                       a.f32(c.output_rank, c.output_groups),
                       a.activations(c.output_groups * c.output_rank)};
      })) {
  b.on_load([this, b, norm](WeightLoader& loader) {
    kv_norm_ = {loader.vector(b.name("kv_norm.weight"), shape_.v_dim), norm.epsilon};
    sinks_ = loader.vector(b.name("attn_sink"), shape_.heads);
  });
}

void WindowMlaAttention::store_kv(const Forward& f, Matrix in) const {
  f.enqueue(WindowMlaStoreOp{shape_, f.batch.rows, f.workspace.rotations[kv_.rope()],
                             kv_down_(f, in, f[buffers_].keys), kv_norm_.scale, kv_norm_.epsilon,
                             kv_.cells(f)});
}

void WindowMlaAttention::operator()(const Forward& f, const LinearInput& input, Output out) const {
  const Matrix in = input.computed(f);
  const Buffers& buffers = f[buffers_];
  const Matrix rotations = f.workspace.rotations[kv_.rope()];
  const Matrix latent_out = buffers.latent_out.first(shape_.heads * in.rows);
  const Matrix grouped = buffers.grouped.first(output_down_.weight().groups * in.rows);
  const Matrix attended = buffers.attended.first(in.rows);

  store_kv(f, in);
  const Matrix projected = query_up_(f, query_down_(f, in), buffers.projected);
  f.enqueue(WindowMlaQueryOp{shape_, rotations, projected, kv_norm_.epsilon, buffers.queries});
  MlaAttentionOp attention = kv_.attention(f, buffers.queries.first(latent_out.rows),
                                           1 / std::sqrt(static_cast<float>(shape_.v_dim)), latent_out);
  attention.sinks = sinks_;
  f.enqueue(attention);
  f.enqueue(InverseRopeOp{shape_, rotations, latent_out, grouped});
  f.enqueue(ConcatGroupsOp{output_down_(f, grouped, buffers.reduced), attended});
  output_up_(f, attended, out);
}

}  // namespace forerun
