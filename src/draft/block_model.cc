#include "draft/block_model.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <utility>

namespace forerun {
namespace {

// A checkpoint as the loader expects it: without "model." before its names, with ".weight" after them, and
// with RoPE pairing the halves of a head. Reordering the channels of queries and keys alike changes no score.
class UniformTensors final : public Tensors {
 public:
  UniformTensors(Tensors& stored, const BlockConfig& config)
      : stored_(stored), head_(config.adjacent_pairs ? config.shape.heads.width : 0) {}

  bool has(const std::string& name) const override { return stored_.has(stored_name(name)); }

  RowReader matrix(const std::string& name, int rows, int cols) override {
    RowReader read = stored_.matrix(stored_name(name), rows, cols);
    if (!is_reordered(name)) return read;
    return [read, cols, head = head_](int first, int count, Bf16* out) {
      for (int i = 0; i < count; ++i) read(stored_channel(first + i, head), 1, out + std::int64_t{i} * cols);
    };
  }

  std::vector<float> vector(const std::string& name, int size) override {
    const std::vector<float> stored = stored_.vector(stored_name(name), size);
    std::vector<float> values = stored;
    for (int i = 0; i < size && is_reordered(name); ++i) values[i] = stored[stored_channel(i, head_)];
    return values;
  }

  std::vector<float> array(const std::string& name, const std::vector<std::int64_t>& shape) override {
    return stored_.array(stored_name(name), shape);
  }
  std::vector<std::int64_t> integers(const std::string& name) override {
    return stored_.integers(stored_name(name));
  }
  void account_for_the_rest() const override { stored_.account_for_the_rest(); }

 private:
  static int stored_channel(int i, int head) {
    return i / head * head + i % (head / 2) * 2 + i % head / (head / 2);
  }

  bool is_reordered(const std::string& name) const {
    return head_ > 0 &&
           (name.find("self_attn.q_") != std::string::npos || name.find("self_attn.k_") != std::string::npos);
  }

  std::string stored_name(std::string name) const {
    if (name.ends_with("_codebook.weight")) name.erase(name.rfind('.'));
    return stored_.has("model." + name) ? "model." + name : name;
  }

  Tensors& stored_;
  int head_;  // 0 if nothing is reordered
};

}  // namespace

BlockModel::BlockModel(const Model& model, Tensors& target_tensors, BlockConfig wiring, Tensors& stored,
                       Precision precision)
    : target(model),
      config(std::move(wiring)),
      vectors(model.backend()),
      layers(model.backend(), config.shape, vectors) {
  UniformTensors tensors(stored, config);
  WeightLoader loader(layers, tensors, vectors, precision);
  const int hidden = config.shape.hidden;
  loader.defer(fusion,
               loader.fusion("fc", hidden, static_cast<int>(config.taps.size()), target.config().hidden));
  context_norm = loader.norm("hidden_norm", hidden);
  for (int i = 0; i < layers.size(); ++i) {
    const std::string prefix = fmt::format("layers.{}.", i);
    layers.weights[i].attention_norm = loader.norm(prefix + "input_layernorm", hidden);
    loader.layer(i, prefix, {hidden});
    loader.keys_and_values(i, prefix, {hidden});
  }
  if (config.conv_taps > 0) load_convolutions(loader, tensors);
  final_norm = loader.norm("norm", hidden);
  vocabulary.load(loader, tensors, config.shape, target, target_tensors, vectors);
  load_heads(loader);
  bytes_ = loader.pack_all();
}

void BlockModel::load_convolutions(WeightLoader& loader, Tensors& tensors) {
  const int hidden = config.shape.hidden;
  convolutions.resize(layers.weights.size());
  for (std::size_t i = 0; i < 2 * convolutions.size(); ++i) {
    const std::string name = fmt::format("layers.{}.{}_conv.", i / 2, i % 2 == 0 ? "attention" : "mlp");
    Convolution& convolution = convolutions[i / 2][i % 2];
    convolution.base =
        vectors.copy_of(tensors.array(name + "base_kernel", {2, config.conv_taps, hidden})).data;
    loader.defer(
        convolution.projection,
        loader.linear({{name + "kernel_projection", 2 * config.conv_taps * hidden / config.conv_group}},
                      {hidden}));
  }
}

void BlockModel::load_heads(WeightLoader& loader) {
  const int hidden = config.shape.hidden;
  const int rank = config.rank;
  if (config.has_confidence)
    loader.defer(
        confidence,
        loader.linear({{"confidence_head.proj", 1}},
                      config.confidence_sees_markov ? std::vector{hidden, rank} : std::vector{hidden}, true));
  if (config.markov == Markov::kNone) return;
  const bool selects = config.markov == Markov::kSelector;
  loader.defer(predecessors,
               loader.table(selects ? "candidate_selector.predecessor_codebook" : "markov_head.markov_w1",
                            config.shape.vocabulary, target.config().vocabulary, rank));
  loader.defer(successors,
               loader.table(selects ? "candidate_selector.successor_codebook" : "markov_head.markov_w2",
                            vocabulary.stored_columns, vocabulary.tokens.size, rank));
  if (selects) loader.defer(mixer, loader.linear({{"candidate_selector.hidden_projection", rank}}, {hidden}));
  if (config.markov == Markov::kGated)
    loader.defer(mixer, loader.linear({{"markov_head.gate_proj", rank}}, {hidden, rank}, true));
  if (config.markov == Markov::kRnn)
    loader.defer(mixer, loader.linear({{"markov_head.joint_proj", 3 * rank}}, {rank, rank, hidden}, true));
}

std::string BlockModel::name() const {
  if (config.markov == Markov::kSelector) return "dflash2";
  return successors || confidence ? "dspark" : "dflash";
}

std::string BlockModel::describe() const {
  constexpr std::array kHeads{"no Markov head", "a vanilla Markov head", "a gated Markov head",
                              "a recurrent Markov head", "a selector"};
  return fmt::format(
      "  {}; {} draft tokens\n  reads the model's streams after {} layers\n  block of {}, {}, with mask "
      "token {}; {} causal layers\n  {}{}, {} confidence head\n",
      forerun::describe(config.shape), vocabulary.tokens.size, fmt::join(config.taps, ", "), config.size,
      config.shifted ? "shifted" : "in place", config.mask_token,
      std::count(config.causal.begin(), config.causal.end(), true), kHeads[static_cast<int>(config.markov)],
      successors ? fmt::format(" of rank {}", config.rank) : "", confidence ? "a" : "no");
}

DraftProfile BlockModel::profile() const {
  const auto step = static_cast<double>(target.step_bytes());
  const int depth = deepest();
  const std::size_t scan =
      sizeof(float) * kNearKeys * vocabulary.tokens.size;  // several passes over a row of logits
  return {.max_depth = depth,
          .scratch_cells = config.size,
          .recomputes = config.ring_window(),
          .usual_depth = depth,
          .pass = static_cast<double>(layers.pass_bytes() + vocabulary.head->bytes) / step,
          .pass_rows = config.size,
          .level = static_cast<double>(scan + (successors ? successors->bytes : 0)) / step,
          .keys = config.shape.latent ? 0 : config.shape.token_bytes() / step};
}

}  // namespace forerun
