#include "models/vision_tower.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <numeric>

namespace forerun {
namespace {

constexpr const char* kTower = "model.vision_model";
constexpr const char* kPatchEmbedding = "model.vision_model.embeddings.patch_embedding";

// Reshapes the patch convolution's weight to a matrix.
class TowerTensors final : public TensorsView {
 public:
  TowerTensors(Tensors& stored, int patch) : TensorsView(stored), patch_(patch) {}

  MatrixSource matrix(const std::string& name, MatrixShape shape) override {
    if (!name.starts_with(kPatchEmbedding)) return stored_.matrix(name, shape);
    const auto values =
        std::make_shared<const std::vector<float>>(stored_.array(name, {shape.rows, 3, patch_, patch_}));
    return {shape.rows, shape.cols,
            [values, cols = std::size_t{1} * shape.cols](int first, int count, Bf16* rows) {
              std::ranges::transform(std::span(*values).subspan(first * cols, count * cols), rows,
                                     [](float value) { return to_bf16(value); });
            }};
  }
  void check_unused() const override {}  // the text model loads next, and checks for both

 private:
  int patch_;
};

std::vector<int> merged_patches_of(const TowerConfig& c) {
  std::vector<int> patches;
  const int squares = c.grid() / c.merge;
  for (int place = 0; place < c.merge * c.merge; ++place) {
    for (int row = 0; row < c.rows(); ++row) {
      patches.push_back((row / squares * c.merge + place / c.merge) * c.grid() + row % squares * c.merge +
                        place % c.merge);
    }
  }
  return patches;
}

}  // namespace

TowerConfig read_siglip(const ConfigFields& given, int merge, int text_hidden) {
  const ConfigFields fields = given.with_defaults(R"({"hidden_size": 1152, "intermediate_size": 3072,
      "num_hidden_layers": 12, "num_attention_heads": 16, "image_size": 224, "patch_size": 32,
      "layer_norm_eps": 1e-6})");
  if (fields.text("hidden_act").value_or("gelu_pytorch_tanh") != "gelu_pytorch_tanh")
    fields.refuse("hidden_act", "gelu_pytorch_tanh");
  if (fields.count("num_channels", 3) != 3) fields.refuse("num_channels", "3");
  TowerConfig c{.tile = read_size(fields, "image_size", 2048),
                .patch = read_size(fields, "patch_size", 128),
                .merge = merge,
                .hidden = read_size(fields, "hidden_size", kMaxHidden),
                .layers = read_size(fields, "num_hidden_layers", 1024),
                .text_hidden = text_hidden};
  if (c.grid() == 0 || c.grid() > 128 || c.grid() % merge != 0)
    fields.refuse("image_size", "up to 128 patches, and a multiple of scale_factor patches");
  const int heads = read_size(fields, "num_attention_heads", kMaxHeads);
  if (c.hidden % (2 * heads) != 0) fields.refuse("num_attention_heads", "a divisor of half the hidden_size");
  c.norm = {c.hidden, static_cast<float>(fields.positive("layer_norm_eps"))};
  c.attention = {.hidden = c.hidden,
                 .heads = {heads, heads, c.hidden / heads},
                 .rope = plain_rope(1, c.hidden / heads),
                 .qkv_bias = true,
                 .output_bias = true,
                 .names = {.output = "out_proj"}};
  c.attention.rope.disable();
  c.mlp = {.hidden = c.hidden,
           .intermediate = read_size(fields, "intermediate_size", kMaxWidth),
           .gate = std::nullopt,
           .activation = ActivationOp::Function::kTanhGelu,
           .bias = true,
           .names = {.up = "fc1", .down = "fc2"}};
  return c;
}

VisionTower::Layer::Layer(const Builder& b, const TowerConfig& c)
    : attention_norm(b / "layer_norm1", c.norm),
      attention(b / "self_attn", c.attention),
      mlp_norm(b / "layer_norm2", c.norm),
      mlp(b / "mlp", c.mlp) {}

VisionTower::VisionTower(Backend& backend, const TowerConfig& c, Tensors& tensors, const Notify& notify)
    : config_(c),
      stack_({}),
      patch_embedding_(Builder(stack_), kPatchEmbedding, c.hidden, 3 * c.patch * c.patch, {.bias = true}),
      final_norm_(Builder(stack_) / kTower / "post_layernorm", c.norm),
      projection_(Builder(stack_), "model.connector.modality_projection.proj", c.text_hidden,
                  c.hidden * c.merge * c.merge,
                  {.input_parts = std::vector(std::size_t{1} * c.merge * c.merge, c.hidden)}) {
  const Builder b = Builder(stack_) / kTower;
  for (int i = 0; i < c.layers; ++i) layers_.emplace_back(b / "encoder.layers" / i, c);
  b.on_load([&](WeightLoader& loader) {
    const std::vector<float> stored =
        loader.array(b.name("embeddings.position_embedding.weight"), {c.patches(), c.hidden});
    const int stride = round_up(c.hidden, kStrideUnit);
    std::vector<float> padded(std::size_t{1} * c.patches() * stride);
    for (std::ptrdiff_t row = 0; row < c.patches(); ++row)
      std::copy_n(stored.begin() + row * c.hidden, c.hidden, padded.begin() + row * stride);
    positions_ = {.data = loader.upload(padded).data,
                  .type = DType::kF32,
                  .rows = c.patches(),
                  .cols = c.hidden,
                  .stride = stride};
  });
  TowerTensors view(tensors, c.patch);
  stack_.load(backend, view, {.notify = notify});
}

VisionTower::Memory::Memory(Arena& arena, const VisionTower& tower)
    : caches(
          tower.stack_.allocate_caches(arena, {.blocks = ceil_div(tower.config_.patches(), kBlockTokens)})),
      workspace(arena, tower.stack_,
                {tower.config_.hidden, tower.config_.patches(), tower.config_.patches()}) {
  const TowerConfig& c = tower.config_;
  const int rows = c.patches();
  std::vector<int> blocks(ceil_div(rows, kBlockTokens));
  std::iota(blocks.begin(), blocks.end(), 0);
  causal = whole = {.runs = arena.copy_of(std::vector{SequenceRows{.rows = rows, .is_prefill = true}}),
                    .blocks = {arena.copy_of(blocks).data, static_cast<int>(blocks.size())}};
  for (Batch* batch : {&causal, &whole}) {
    batch->rows = arena.span<Row>(rows);
    batch->near_cells = arena.table<int>(rows, kNearKeys);
  }
  causal.prefill_rows = rows;
  tokens = arena.span<Token>(rows);
  merged_patches = arena.copy_of(merged_patches_of(c));
  const DType activations = tower.backend().traits().activations;
  pixels = arena.matrix(DType::kF32, rows, 3 * c.patch * c.patch);
  patches = arena.matrix(activations, rows, pixels.cols);
  states = arena.matrix(DType::kF32, rows, c.hidden);
  norm_input = arena.matrix(DType::kF32, rows, c.hidden);
  merged = arena.matrix(activations, c.rows(), width_of_parts(c.merge * c.merge, c.hidden));
}

// A patch's values are ordered by channel, row and column, like the convolution's.
void VisionTower::upload_patches(std::span<const std::uint8_t> tile, Matrix pixels) const {
  const TowerConfig& c = config_;
  FORERUN_CHECK(tile.size() == c.tile_bytes());
  std::vector<float> values(std::size_t{1} * pixels.rows * pixels.stride);
  for (int patch = 0; patch < c.patches(); ++patch) {
    float* out = &values[std::size_t{1} * patch * pixels.stride];
    const int corner = (patch / c.grid() * c.tile + patch % c.grid()) * c.patch;
    for (int channel = 0; channel < 3; ++channel) {
      for (int y = 0; y < c.patch; ++y) {
        for (int x = 0; x < c.patch; ++x)
          *out++ = static_cast<float>(tile[3 * (corner + y * c.tile + x) + channel]) * c.gain[channel] +
                   c.offset[channel];
      }
    }
  }
  backend().upload(pixels.data, values.data(), sizeof(float) * values.size());
}

void VisionTower::encode(std::span<const std::uint8_t> tile, const Memory& memory, Matrix out) const {
  const Forward f{stack_, memory.workspace, memory.caches, memory.causal, &memory.whole};
  const Matrix states = memory.states;
  const auto normed = [&](const LayerNorm& norm) {
    f.enqueue(CopyRowsOp{states, memory.norm_input});
    return norm(f, memory.norm_input);
  };
  upload_patches(tile, memory.pixels);
  f.enqueue(LayOutPromptsOp{memory.tokens, memory.causal, memory.whole});
  f.fill_rope_tables(f.batch.rows);
  f.enqueue(CopyRowsOp{memory.pixels, memory.patches});
  f.enqueue(CopyRowsOp{positions_, states});
  patch_embedding_(f, memory.patches, add_to(states));
  for (const Layer& layer : layers_) {
    layer.attention(f, normed(layer.attention_norm), add_to(states));
    layer.mlp(f, normed(layer.mlp_norm), add_to(states));
  }
  final_norm_(f, states);
  for (int place = 0; place < config_.merge * config_.merge; ++place) {
    const DeviceSpan<int> patches{&memory.merged_patches.data[std::size_t{1} * place * out.rows], out.rows};
    f.enqueue(CopyRowsOp{states, memory.merged.part(place, states.cols), {.from = patches}});
  }
  projection_(f, memory.merged, store_in(out));
}

}  // namespace forerun
