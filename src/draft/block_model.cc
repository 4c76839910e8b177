#include "draft/block_model.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <numeric>

namespace forerun {
namespace {

// Trainers differ in a "model." before the names, and in a ".weight" after a codebook's.
class BlockTensors final : public TensorsView {
 public:
  using TensorsView::TensorsView;

  bool has(const std::string& name) const override { return stored_.has(stored_name(name)); }
  MatrixSource matrix(const std::string& name, MatrixShape shape) override {
    return widened(stored_.matrix(stored_name(name), shape));
  }
  std::vector<float> vector(const std::string& name, int size) override {
    return stored_.vector(stored_name(name), size);
  }
  std::vector<float> array(const std::string& name, const std::vector<std::int64_t>& shape) override {
    return stored_.array(stored_name(name), shape);
  }
  std::vector<std::int64_t> integers(const std::string& name) override {
    return stored_.integers(stored_name(name));
  }

 private:
  std::string stored_name(std::string name) const {
    if (name.ends_with("_codebook.weight")) name.erase(name.rfind('.'));
    return stored_.has("model." + name) ? "model." + name : name;
  }
};

// DeepSeek-V4 keeps its drafter under "mtp.", by stage. The first stage has the projection of the target's
// hidden states, and the last has the heads. The confidence head has no bias.
class V4DsparkTensors final : public TensorsView {
 public:
  V4DsparkTensors(Tensors& stored, int stages) : TensorsView(stored), last_(fmt::format("{}.", stages - 1)) {}

  bool has(const std::string& name) const override { return stored_.has(stored_name(name)); }
  MatrixSource matrix(const std::string& name, MatrixShape shape) override {
    return stored_.matrix(stored_name(name), shape);
  }
  std::vector<float> vector(const std::string& name, int size) override {
    return name == "confidence_head.proj.bias" ? std::vector<float>(size)
                                               : stored_.vector(stored_name(name), size);
  }
  std::vector<float> array(const std::string& name, const std::vector<std::int64_t>& shape) override {
    return stored_.array(stored_name(name), shape);
  }
  void ignore(const std::string& prefix) override { stored_.ignore(stored_name(prefix)); }

 private:
  std::string stored_name(const std::string& name) const {
    const std::size_t dot = name.find('.');
    if (name.starts_with("layers.")) return name.substr(dot + 1);
    if (name.starts_with("fc.")) return "0.main_proj" + name.substr(dot);
    return name.starts_with("hidden_norm.") ? "0.main_norm" + name.substr(dot) : last_ + name;
  }

  std::string last_;
};

// The context's vectors skip the hyper-connection and the norm.
struct V4BlockLayer final : DeepSeekV4Layer {
  using DeepSeekV4Layer::DeepSeekV4Layer;

  void store_kv(const Forward& f, Matrix context) const override { attention.store_kv(f, context); }
};

GqaConfig block_attention(const BlockConfig& config, int index) {
  GqaConfig gqa = config.shape.layers[index].attention;
  gqa.interleaved_rope = config.interleaved_rope;
  return gqa;
}

// DFlash 2 convolves a sublayer's input and its output over the earlier rows of the block. A kernel is a
// stored base plus a projection of the row's own input.
struct BlockConvolution {
  struct Buffers {
    Matrix kernels, unconvolved, convolved;
  };

  const BlockConfig& config;
  int kernel_width;
  Linear projection;
  const float* base = nullptr;  // [input or output][tap][channel]
  Scratch<Buffers> buffers;

  BlockConvolution(const Builder& b, const BlockConfig& c)
      : config(c),
        kernel_width(2 * c.conv_taps * c.shape.hidden / c.conv_group),
        projection(b.uncounted(), "kernel_projection", kernel_width, c.shape.hidden),
        buffers(b.scratch("convolution", [this](const ScratchAllocator& a) {
          const auto f32 = [&](int cols) { return a.arena.matrix(DType::kF32, a.sizes.draft_rows, cols); };
          return Buffers{f32(kernel_width), f32(a.sizes.hidden), f32(a.sizes.hidden)};
        })) {
    b.on_load([this, b](WeightLoader& loader) {
      base =
          loader.upload(loader.array(b.name("base_kernel"), {2, config.conv_taps, config.shape.hidden})).data;
    });
  }

  void around(const Forward& f, const RmsNorm& norm, const Sublayer& sublayer, Matrix residual) const {
    const Buffers& own = f[buffers];
    const Matrix values = own.unconvolved.first(residual.rows);
    const auto convolve = [&](int side, Matrix out) {
      const int first = side * config.conv_taps * residual.cols;
      f.enqueue(BlockConvOp{values, base + first, own.kernels, first / config.conv_group, config.conv_taps,
                            config.conv_group, config.size, out, side == 1});
    };
    const Matrix normed = norm(f, residual);
    projection(f, normed, own.kernels);
    f.enqueue(RmsNormOp{residual, norm.weights(), values});
    convolve(0, own.convolved);
    f.enqueue(CopyRowsOp{own.convolved, normed});
    sublayer(f, normed, store_in(values));
    convolve(1, residual);
  }
};

// Llama's layer, in DFlash 2 with a convolution around each sublayer.
struct BlockLayer final : DecoderLayer {
  RmsNorm attention_norm;
  GqaAttention attention;
  RmsNorm mlp_norm;
  Mlp mlp;
  std::unique_ptr<BlockConvolution> attention_conv, mlp_conv;

  BlockLayer(const Builder& b, const BlockConfig& c, int index)
      : attention_norm(b / "input_layernorm", c.shape.norm),
        attention(b.with_store_kv() / "self_attn", block_attention(c, index)),
        mlp_norm(b / "post_attention_layernorm", c.shape.norm),
        mlp(b / "mlp", c.shape.layers[index].mlp),
        attention_conv(c.conv_taps > 0 ? std::make_unique<BlockConvolution>(b / "attention_conv", c)
                                       : nullptr),
        mlp_conv(c.conv_taps > 0 ? std::make_unique<BlockConvolution>(b / "mlp_conv", c) : nullptr) {}

  void attend(const Forward& f, Matrix residual) const override {
    if (attention_conv) return attention_conv->around(f, attention_norm, attention, residual);
    attention(f, attention_norm.deferred(f, residual), add_to(residual));
  }

  void feed_forward(const Forward& f, Matrix residual) const override {
    if (mlp_conv) return mlp_conv->around(f, mlp_norm, mlp, residual);
    mlp(f, mlp_norm.deferred(f, residual), add_to(residual));
  }

  void store_kv(const Forward& f, Matrix context) const override { attention.store_kv(f, context); }
};

}  // namespace

BlockModel::BlockModel(const Model& model, Tensors& target_tensors, BlockConfig settings, Tensors& stored,
                       const DraftOptions& options)
    : target(model),
      config(std::move(settings)),
      stack({.ranks = config.v4_layer ? target.ranks() : nullptr, .max_window = options.max_window}),
      fusion(make_fusion(Builder(stack), "fc", config.shape.hidden,
                         static_cast<int>(config.aux_layers.size()), target.info().hidden)),
      context_norm(Builder(stack) / "hidden_norm", config.shape.norm),
      final_norm(Builder(stack) / "norm", config.shape.norm) {
  const Builder b(stack);
  for (int i = 0; i < std::ssize(config.shape.layers); ++i)
    layers.push_back(std::make_unique<BlockLayer>(b / "layers" / i, config, i));
  if (config.v4_layer) {
    for (int i = 0; i < config.shape.num_layers; ++i)
      layers.push_back(std::make_unique<V4BlockLayer>(b / "layers" / i, *config.v4_layer));
    output_connection = make_deepseek_v4_output(b, config.v4_layer->streams);
  }
  b.on_load([&](WeightLoader& loader) { vocabulary.load(loader, config.shape, target, target_tensors); });
  declare_heads(b.uncounted());
  const auto tensors =
      config.v4_layer
          ? std::unique_ptr<Tensors>(std::make_unique<V4DsparkTensors>(stored, config.shape.num_layers))
          : std::make_unique<BlockTensors>(stored);
  stack.load(target.backend(), *tensors, {options.precision});
}

void BlockModel::declare_heads(const Builder& b) {
  const int hidden = config.shape.hidden;
  const int rank = config.rank;
  const auto biased = [&](const char* module, int outputs, const std::vector<int>& inputs) {
    return std::make_unique<Linear>(b, module, outputs, std::reduce(inputs.begin(), inputs.end()),
                                    LinearOptions{.bias = true, .input_parts = inputs});
  };
  if (config.has_confidence)
    confidence = biased("confidence_head.proj", 1,
                        config.confidence_sees_markov ? std::vector{hidden, rank} : std::vector{hidden});
  if (config.markov == Markov::kNone) return;
  const bool selects = config.markov == Markov::kSelector;
  b.on_load([this, selects, rank](WeightLoader& loader) {
    const char* before = selects ? "candidate_selector.predecessor_codebook" : "markov_head.markov_w1";
    const char* after = selects ? "candidate_selector.successor_codebook" : "markov_head.markov_w2";
    loader.pack_later(predecessors, loader.as_table(loader.table(before, config.shape.vocabulary,
                                                                 target.info().vocabulary, rank)));
    loader.pack_later(successors, loader.as_table(loader.table(after, vocabulary.stored_columns,
                                                               vocabulary.tokens.size, rank)));
  });
  if (selects) mixer = std::make_unique<Linear>(b, "candidate_selector.hidden_projection", rank, hidden);
  if (config.markov == Markov::kGated) mixer = biased("markov_head.gate_proj", rank, {hidden, rank});
  if (config.markov == Markov::kRnn) mixer = biased("markov_head.joint_proj", 3 * rank, {rank, rank, hidden});
}

std::string BlockModel::name() const {
  if (config.markov == Markov::kSelector) return "dflash2";
  return successors || confidence ? "dspark" : "dflash";
}

std::string BlockModel::describe() const {
  constexpr std::array kHeads{"no Markov head", "a vanilla Markov head", "a gated Markov head",
                              "a recurrent Markov head", "a selector"};
  return fmt::format(
      "  {}; {} draft tokens\n  reads the model's hidden states after {} layers\n"
      "  block of {}, {}, with mask token {}; {} causal layers\n  {}{}, {} confidence head\n",
      ModelInfo{config.shape, stack.stats()}.describe(), vocabulary.tokens.size,
      fmt::join(config.aux_layers, ", "), config.size, config.shifted ? "shifted" : "in place",
      config.mask_token, std::count(config.causal.begin(), config.causal.end(), true),
      kHeads[static_cast<int>(config.markov)], successors ? fmt::format(" of rank {}", config.rank) : "",
      confidence ? "a" : "no");
}

DraftProfile BlockModel::profile() const {
  const auto step = target.step_cost();
  const int depth = deepest();
  const std::size_t scan =
      sizeof(float) * kNearKeys * vocabulary.tokens.size;  // several passes over a row of logits
  return {.max_depth = depth,
          .scratch_cells = config.size,
          .recomputes = ring_window(),
          .usual_depth = depth,
          .pass = static_cast<double>(stack.active_bytes().device + vocabulary.head->bytes) / step,
          .pass_rows = config.size,
          .level = static_cast<double>(scan + (successors ? successors->bytes : 0)) / step,
          .keys = config.v4_layer ? 0 : stack.stats().token_bytes() / step};
}

}  // namespace forerun
