#include "models/vision/tower_layers.h"

#include <algorithm>
#include <cmath>

#include "base/fail.h"

namespace forerun {
namespace {

// Queries, keys and values, in that order.
std::vector<LinearPart> qkv_parts(Heads heads, const TowerAttentionConfig& c) {
  const int queries = heads.queries * heads.head_dim;
  const int keys = heads.kv * heads.head_dim;
  if (!c.names.fused.empty()) return {{c.names.fused, queries + 2 * keys}};
  RowOrder order;
  if (c.head_order)
    order = [width = heads.head_dim, own = c.head_order](int row) {
      return row / width * width + own(row % width);
    };
  return {{c.names.query, queries, queries, order}, {c.names.key, keys, keys, order}, {c.names.value, keys}};
}

// A bound may be infinite, and has the shape [] or [1].
float read_bound(Tensors& tensors, const std::string& name) {
  return tensors.array(name, std::vector<std::int64_t>(tensors.shape_of(name).size(), 1))[0];
}

}  // namespace

SquareBuffer::SquareBuffer(const Builder& b, const TowerConfig& c, std::string_view name, Type type, int cols)
    : scratch_(b.scratch(fmt::format("{} of squares, {} {}", name, static_cast<int>(type), cols),
                         [=, patches = c.merge * c.merge](const ScratchAllocator& allocator) {
                           return allocator.arena.matrix(
                               type == kF32 ? DType::kF32 : allocator.stack.backend().traits().activations,
                               allocator.sizes.rows / patches, cols);
                         })) {}

DeviceTable<float> upload_table(WeightLoader& loader, std::span<const float> values, int rows, int width,
                                std::size_t stride) {
  std::vector<float> packed;
  for (int row = 0; row < rows; ++row)
    std::ranges::copy(values.subspan(row * stride, width), std::back_inserter(packed));
  return {loader.upload(packed).data, width};
}

PatchConvolution::PatchConvolution(const Builder& b, const TowerConfig& c, bool has_bias, bool has_frames)
    : format_(c.patch), patches_(b.activations("patches", c.patch.values())) {
  std::vector<std::int64_t> shape{c.hidden, 3, c.patch.edge, c.patch.edge};
  if (has_frames) shape.insert(shape.begin() + 2, c.patch.frames);
  b.on_load([=, this, hidden = c.hidden](WeightLoader& loader) {
    WeightSource source =
        WeightLoader::as_bf16(matrix_from_floats(loader.array(b.name("weight"), shape), format_.values()));
    if (has_bias) source.bias = loader.floats(b.name("bias"), hidden);
    loader.pack_later(weight_, std::move(source));
  });
}

void PatchConvolution::operator()(const PatchChunk& chunk) const {
  const Matrix patches = chunk.f[patches_].first(chunk.states.rows);
  chunk.f.enqueue(CutPatchesOp{chunk.pixels, chunk.grid, format_, patches});
  chunk.f.enqueue(MatmulOp{patches, *weight_, chunk.states});
}

SquarePositions::SquarePositions(const Builder& b, int side, int hidden) : side_(side) {
  b.on_load([this, b, hidden](WeightLoader& loader) {
    table_ = {loader.upload(loader.array(b.name("weight"), {std::int64_t{side_} * side_, hidden})).data,
              hidden};
  });
}

ClampedLinear::ClampedLinear(const Builder& b, const std::vector<LinearPart>& parts, int inputs,
                             bool has_bias, bool clamps) {
  if (!clamps) {
    linears_.emplace_back(b, parts, inputs, LinearOptions{.bias = has_bias});
    return;
  }
  clamped_ = b.activations("clamped", inputs);
  for (const LinearPart& part : parts) {
    linears_.emplace_back(b, std::vector{part}, inputs, LinearOptions{.bias = has_bias});
    b.on_load([&own = bounds_.emplace_back(),
               prefix = b.name(part.module.substr(0, part.module.rfind('.') + 1))](WeightLoader& loader) {
      const auto read = [&](const char* name) { return read_bound(loader.tensors(), prefix + name); };
      own = {read("input_min"), read("input_max"), read("output_min"), read("output_max")};
      if (!(own.input_min <= own.input_max && own.output_min <= own.output_max))
        fail("the bounds {}* are not two ranges; fetch the weights again", prefix);
    });
  }
}

void ClampedLinear::operator()(const Forward& f, Matrix in, Output out) const {
  if (bounds_.empty()) return linears_[0](f, in, out);
  const Matrix clamped = f[clamped_].first(in.rows);
  for (int i = 0, start = 0; i < std::ssize(linears_); start += linears_[i++].cols()) {
    const Matrix own = out.to.columns(start, linears_[i].cols());
    f.enqueue(ClampOp{in, bounds_[i].input_min, bounds_[i].input_max, clamped});
    linears_[i](f, clamped, store_in(own));
    f.enqueue(ClampOp{own, bounds_[i].output_min, bounds_[i].output_max, own});
  }
}

TowerAttention::TowerAttention(const Builder& b, const TowerConfig& tower, const TowerAttentionConfig& c)
    : qkv_(b, qkv_parts(tower.heads, c), tower.hidden, c.has_bias, c.clamps),
      output_(b, {{c.names.output, tower.hidden}}, tower.heads.queries * tower.heads.head_dim, c.has_bias,
              c.clamps),
      projected_(b.f32("qkv", (tower.heads.queries + 2 * tower.heads.kv) * tower.heads.head_dim)),
      attended_(b.activations("attended", tower.heads.queries * tower.heads.head_dim)) {
  if (c.head_epsilon == 0) return;
  b.on_load([this, b, c, width = tower.heads.head_dim](WeightLoader& loader) {
    const auto head_norm = [&](const std::string& module, float gain) {
      const std::vector<float> stored = loader.floats(b.name(module + ".weight"), width);
      std::vector<float> scale(width);
      for (int i = 0; i < width; ++i) scale[i] = stored[c.head_order(i)] * gain;
      return Norm{loader.upload(scale).data, c.head_epsilon};
    };
    // The kernels always divide scores by sqrt(head_dim), which the queries' gain undoes.
    norms_ = {.query_norm = head_norm(c.names.query_norm, std::sqrt(static_cast<float>(width))),
              .key_norm = head_norm(c.names.key_norm, 1),
              .value_norm = {loader.upload(std::vector(width, 1.0F)).data, c.head_epsilon}};
  });
}

void TowerAttention::project(const PatchChunk& chunk, Matrix in) const {
  const Matrix projected = chunk.f[projected_].first(in.rows);
  Rotary rotary = norms_;
  rotary.rotations = chunk.rotations;
  qkv_(chunk.f, in, store_in(projected));
  chunk.f.enqueue(RopeAndStoreKvOp{projected, rotary, chunk.kv, chunk.f.batch, chunk.queries});
}

void TowerAttention::attend(const PatchChunk& chunk, Output out) const {
  const Matrix attended = chunk.f[attended_].first(chunk.states.rows);
  chunk.f.enqueue(AttentionOp{chunk.queries, chunk.kv, chunk.f.batch, chunk.space, attended});
  output_(chunk.f, attended, out);
}

UnfusedMlp::UnfusedMlp(const Builder& b, const MlpConfig& c, bool clamps)
    : gate_(b, {{c.names.gate, c.intermediate}}, c.hidden, c.bias, clamps),
      up_(b, {{c.names.up, c.intermediate}}, c.hidden, c.bias, clamps),
      down_(b, {{c.names.down, c.hidden}}, c.intermediate, c.bias, clamps),
      activation_(c.activation),
      projected_(b.f32("intermediate", c.intermediate)),
      activated_(b.activations("intermediate", c.intermediate)) {}

void UnfusedMlp::operator()(const Forward& f, const LinearInput& in, Output out) const {
  const Matrix normed = in.computed(f);
  const Matrix projected = f[projected_].first(normed.rows);
  const Matrix activated = f[activated_].first(normed.rows);
  gate_(f, normed, store_in(projected));
  f.enqueue(ActivationOp{activation_, projected, activated});
  up_(f, normed, store_in(projected));
  f.enqueue(MultiplyOp{activated, projected});
  down_(f, activated, out);
}

std::unique_ptr<Sublayer> make_tower_mlp(const Builder& b, const MlpConfig& c, bool clamps) {
  if (clamps || (c.gate && c.activation == ActivationOp::Function::kGelu))
    return std::make_unique<UnfusedMlp>(b, c, clamps);
  return std::make_unique<Mlp>(b, c);
}

Projector::Projector(const Builder& b, const TowerConfig& tower, const Config& c)
    : first_(b, c.first, c.width, c.inputs, {.bias = c.has_bias}),
      second_(b, c.second, tower.text_hidden, c.width, {.bias = c.has_bias}),
      activation_(c.activation),
      projected_(b, tower, "projected", SquareBuffer::kF32, c.width),
      activated_(b, tower, "activated", SquareBuffer::kActivations, c.width),
      out_(b, tower, "features", SquareBuffer::kF32, tower.text_hidden) {}

Matrix Projector::operator()(const PatchChunk& chunk, Matrix in) const {
  chunk.f.enqueue(ActivationOp{activation_, first_(chunk.f, in, projected_(chunk)), activated_(chunk)});
  return second_(chunk.f, activated_(chunk), out_(chunk));
}

}  // namespace forerun
