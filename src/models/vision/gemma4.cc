// Gemma 4: a picture is scaled to a budget of tokens. The tower has Gemma's layers with 2-D RoPE, then
// average pooling. The unified models have no attention, and embed each square of pixels directly.
#include <array>
#include <cmath>
#include <nlohmann/json.hpp>

#include "models/vision/tower_layers.h"
#include "models/vision/vision_spec.h"

namespace forerun {
namespace {

// The budgets that the models were trained with.
constexpr std::array kBudgets{70, 140, 280, 560, 1120};

struct Gemma4VisionConfig {
  int layers;
  int positions;  // on each axis
  NormConfig norm;
  TowerAttentionConfig attention;
  MlpConfig mlp;
  bool standardizes;
};

// An RMSNorm without weights, and the projection to the text model's width.
struct Embedder {
  Norm norm;
  SquareBuffer normed, features;
  Linear projection;

  Embedder(const Builder& b, const TowerConfig& c, float epsilon)
      : normed(b, c, "normed", SquareBuffer::kActivations, c.hidden),
        features(b, c, "features", SquareBuffer::kF32, c.text_hidden),
        projection(b, "model.embed_vision.embedding_projection", c.text_hidden, c.hidden) {
    b.on_load([this, epsilon, width = c.hidden](WeightLoader& loader) {
      norm = {loader.upload(std::vector(width, 1.0F)).data, epsilon};
    });
  }

  void emit(const PatchChunk& chunk, Matrix squares) const {
    chunk.f.enqueue(RmsNormOp{squares, norm, normed(chunk)});
    chunk.emit(0, projection(chunk.f, normed(chunk), features(chunk)));
  }
};

struct Gemma4TowerLayer {
  RmsNorm before_attention;
  TowerAttention attention;
  RmsNorm after_attention, before_mlp;
  std::unique_ptr<Sublayer> mlp;
  RmsNorm after_mlp;
  Scratch<Matrix> branch_buffer;

  Gemma4TowerLayer(const Builder& b, const TowerConfig& tower, const Gemma4VisionConfig& c)
      : before_attention(b / "input_layernorm", c.norm),
        attention(b / "self_attn", tower, c.attention),
        after_attention(b / "post_attention_layernorm", c.norm),
        before_mlp(b / "pre_feedforward_layernorm", c.norm),
        mlp(make_tower_mlp(b / "mlp", c.mlp, c.attention.clamps)),
        after_mlp(b / "post_feedforward_layernorm", c.norm),
        branch_buffer(b.f32("branch", tower.hidden)) {}

  void operator()(PatchChunks chunks) const {
    for (const PatchChunk& chunk : chunks) attention.project(chunk, before_attention(chunk.f, chunk.states));
    for (const PatchChunk& chunk : chunks) {
      const Forward& f = chunk.f;
      const Matrix branch = f[branch_buffer].first(chunk.states.rows);
      const auto add_branch = [&](const RmsNorm& norm) {
        norm.in_place(f, branch);
        f.enqueue(ScaleAddOp{branch, 1, chunk.states, 1});
      };
      attention.attend(chunk, store_in(branch));
      add_branch(after_attention);
      (*mlp)(f, before_mlp(f, chunk.states), store_in(branch));
      add_branch(after_mlp);
    }
  }
};

struct Gemma4Tower final : TowerLayers {
  PatchFormat format;
  Scratch<Matrix> patches;
  Linear patch_embedding;
  DeviceTable<float> by_x, by_y;
  std::deque<Gemma4TowerLayer> layers;
  SquareBuffer pooled;
  const float* bias = nullptr;
  const float* scale = nullptr;
  Embedder embedder;

  Gemma4Tower(const Builder& root, const TowerConfig& tower, const Gemma4VisionConfig& c)
      : format(tower.patch),
        patches(root.activations("patches", format.values())),
        patch_embedding(root, "model.vision_tower.patch_embedder.input_proj", tower.hidden, format.values()),
        pooled(root, tower, "pooled", SquareBuffer::kF32, tower.hidden),
        embedder(root, tower, c.norm.epsilon) {
    const Builder b = root / "model.vision_tower";
    for (int i = 0; i < c.layers; ++i) layers.emplace_back(b / "encoder.layers" / i, tower, c);
    b.on_load([this, b, c, used = tower.max_rows * tower.merge](WeightLoader& loader) {
      const int width = c.norm.size;
      const std::vector<float> both =
          loader.array(b.name("patch_embedder.position_embedding_table"), {2, c.positions, width});
      by_x = upload_table(loader, both, used, width, width);
      by_y = upload_table(loader, std::span(both).subspan(both.size() / 2), used, width, width);
      if (!c.standardizes) return;
      bias = loader.vector(b.name("std_bias"), width);
      scale = loader.vector(b.name("std_scale"), width);
    });
  }

  void operator()(PatchChunks chunks) const override {
    for (const PatchChunk& chunk : chunks) {
      const Matrix pixels = chunk.f[patches].first(chunk.states.rows);
      chunk.f.enqueue(CutPatchesOp{chunk.pixels, chunk.grid, format, pixels});
      patch_embedding(chunk.f, pixels, store_in(chunk.states));
      chunk.f.enqueue(AddAxisPositionsOp{chunk.grid, by_x, by_y, chunk.states});
    }
    for (const Gemma4TowerLayer& layer : layers) layer(chunks);
    for (const PatchChunk& chunk : chunks) {
      const float gain = std::sqrt(static_cast<float>(chunk.states.cols));
      chunk.f.enqueue(AveragePatchesOp{chunk.states, pooled(chunk), gain, bias, scale});
      embedder.emit(chunk, pooled(chunk));
    }
  }
};

struct UnifiedTower final : TowerLayers {
  static constexpr float kEpsilon = 1e-5F;

  PatchFormat format;
  Scratch<Matrix> patches;
  LayerNorm pixel_norm;
  Linear patch_embedding;
  LayerNorm patch_norm;
  DeviceTable<float> by_x, by_y;
  LayerNorm position_norm;
  Embedder embedder;

  UnifiedTower(const Builder& b, const TowerConfig& c, int positions, float rms_epsilon)
      : format(c.patch),
        patches(b.f32("patches", format.values())),
        pixel_norm(b / "model.embed_vision.patch_ln1", {format.values(), kEpsilon}),
        patch_embedding(b, "model.embed_vision.patch_dense", c.hidden, format.values(), {.bias = true}),
        patch_norm(b / "model.embed_vision.patch_ln2", {c.hidden, kEpsilon}),
        position_norm(b / "model.embed_vision.pos_norm", {c.hidden, kEpsilon}),
        embedder(b, c, rms_epsilon) {
    b.on_load([this, positions, width = c.hidden, used = c.max_rows](WeightLoader& loader) {
      const std::vector<float> both = loader.array("model.embed_vision.pos_embedding", {positions, 2, width});
      by_x = upload_table(loader, both, used, width, std::size_t{2} * width);
      by_y = upload_table(loader, std::span(both).subspan(width), used, width, std::size_t{2} * width);
    });
  }

  void operator()(PatchChunks chunks) const override {
    for (const PatchChunk& chunk : chunks) {
      const Forward& f = chunk.f;
      const Matrix pixels = f[patches].first(chunk.states.rows);
      f.enqueue(CutPatchesOp{chunk.pixels, chunk.grid, format, pixels});
      patch_embedding(f, pixel_norm(f, pixels), store_in(chunk.states));
      patch_norm.in_place(f, chunk.states);
      f.enqueue(AddAxisPositionsOp{chunk.grid, by_x, by_y, chunk.states});
      position_norm.in_place(f, chunk.states);
      embedder.emit(chunk, chunk.states);
    }
  }
};

// Scales the picture, up or down, to the area of `budget` squares, and rounds both edges down to whole
// squares.
PictureSize fill_budget(PictureSize picture, int unit, int budget) {
  const double factor = std::sqrt(1.0 * budget * unit * unit / static_cast<double>(picture.pixels()));
  const auto squares_in = [&](int edge) { return static_cast<int>(factor * edge / unit); };
  PictureSize squares{squares_in(picture.height), squares_in(picture.width)};
  if (squares.height == 0) squares = {1, std::min(picture.width / picture.height, budget)};
  if (squares.width == 0) squares = {std::min(picture.height / picture.width, budget), 1};
  return {squares.height * unit, squares.width * unit};
}

// What both kinds of Gemma 4 share: all but the tower's layers.
VisionSpec read_gemma4_images(const VisionSettings& given, const Fields& vision, const char* width_key,
                              const char* usual_direction) {
  const ConfigFields processor = given.processor.with_defaults(R"({"do_normalize": false})");
  VisionSpec spec = read_common_vision(processor, vision, given.text, width_key);
  TowerConfig& tower = spec.tower;
  tower.patch.channels_last = true;
  tower.merge = read_size(vision, "pooling_kernel_size", 4, 3);
  tower.max_rows = read_size(processor, "max_soft_tokens", kBudgets.back(), 280);
  for (const int budget : kBudgets) {
    if (given.max_tokens && (budget <= *given.max_tokens || budget == kBudgets[0])) tower.max_rows = budget;
  }
  const Fields text = given.config.object("text_config").value_or(given.config);
  const char* key = "use_bidirectional_attention";
  tower.input = {
      .is_bidirectional = !text.is_null(key) && text.text(key).value_or(usual_direction) == "vision",
      .stand_in = text.integer("pad_token_id").value_or(0)};
  if (tower.input.stand_in < 0 || tower.input.stand_in >= given.text.vocabulary)
    text.refuse("pad_token_id", "a token of the vocabulary");
  spec.tokens = {.marker = "<|image|>", .others = {"<|image>", "<image|>"}};
  spec.lay_out = [unit = tower.square_edge(), budget = tower.max_rows](PictureSize picture) {
    return ImageLayout{{fill_budget(picture, unit, budget)}, {"<|image>", "<image|>"}};
  };
  return spec;
}

int read_positions(const Fields& vision, const char* key, int needed) {
  const int positions = read_size(vision, key, 1 << 15);
  if (positions < needed) vision.refuse(key, fmt::format("at least {}, for the longest picture", needed));
  return positions;
}

}  // namespace

VisionSpec read_gemma4_vision(const VisionSettings& given) {
  const ConfigFields vision = given.vision.with_defaults(R"({"hidden_size": 768, "intermediate_size": 3072,
      "num_hidden_layers": 16, "num_attention_heads": 12, "num_key_value_heads": 12, "head_dim": 64, "patch_size": 16,
      "hidden_activation": "gelu_pytorch_tanh", "rms_norm_eps": 1e-6, "position_embedding_size": 10240})");
  VisionSpec spec = read_gemma4_images(given, vision, "hidden_size", "");
  TowerConfig& tower = spec.tower;
  for (int channel = 0; channel < 3; ++channel) {  // the tower reads 2 x - 1
    tower.patch.gain[channel] *= 2;
    tower.patch.offset[channel] = 2 * tower.patch.offset[channel] - 1;
  }
  tower.heads = read_heads(vision, {.hidden = tower.hidden});
  const int width = tower.heads.head_dim;
  const bool clamps = vision.flag("use_clipped_linears").value_or(false);
  if (width % 4 != 0 || (clamps && tower.heads.kv * width % kStrideUnit != 0))
    vision.refuse("head_dim", "a multiple of 4, and with use_clipped_linears one of 64 over all KV heads");
  if (read_tower_activation(vision, "hidden_activation") != ActivationOp::Function::kTanhGelu)
    vision.refuse("hidden_activation", "gelu_pytorch_tanh");
  tower.frequencies = axial_frequencies(read_rope_base(vision, 100), width);

  // The stored quarters of a head are x1, x2, y1, y2, where 1 pairs with 2. The kernels want y1, x1, y2, x2.
  const RowOrder head_order = [quarter = width / 4](int element) {
    return std::array{2, 0, 3, 1}[element / quarter] * quarter + element % quarter;
  };
  const auto epsilon = static_cast<float>(vision.positive("rms_norm_eps"));
  const Gemma4VisionConfig c{
      .layers = read_size(vision, "num_hidden_layers", 1024),
      .positions = read_positions(vision, "position_embedding_size", tower.max_rows * tower.merge),
      .norm = {tower.hidden, epsilon},
      .attention = {.names = {.query = "q_proj.linear",
                              .key = "k_proj.linear",
                              .value = "v_proj.linear",
                              .output = "o_proj.linear"},
                    .clamps = clamps,
                    .head_epsilon = epsilon,
                    .head_order = head_order},
      .mlp = {.hidden = tower.hidden,
              .intermediate = read_size(vision, "intermediate_size", kMaxWidth),
              .gate = kGeluGate,
              .activation = ActivationOp::Function::kTanhGelu,
              .names = {"gate_proj.linear", "up_proj.linear", "down_proj.linear"}},
      .standardizes = vision.flag("standardize").value_or(false)};
  tower.make_layers = [c](const Builder& b, const TowerConfig& own) {
    return std::make_unique<Gemma4Tower>(b, own, c);
  };
  return spec;
}

VisionSpec read_gemma4_unified_vision(const VisionSettings& given) {
  const ConfigFields vision = given.vision.with_defaults(
      R"({"patch_size": 16, "mm_embed_dim": 3840, "mm_posemb_size": 1120, "rms_norm_eps": 1e-6})");
  VisionSpec spec = read_gemma4_images(given, vision, "mm_embed_dim", "vision");
  TowerConfig& tower = spec.tower;
  tower.patch.edge = tower.square_edge();
  tower.merge = 1;
  tower.make_layers = [positions = read_positions(vision, "mm_posemb_size", tower.max_rows),
                       epsilon = static_cast<float>(vision.positive("rms_norm_eps"))](const Builder& b,
                                                                                      const TowerConfig& c) {
    return std::make_unique<UnifiedTower>(b, c, positions, epsilon);
  };
  return spec;
}

}  // namespace forerun
