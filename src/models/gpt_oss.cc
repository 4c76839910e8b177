// gpt-oss: GQA with attention sinks, a sliding window in every other layer, and MoE with biases and a clamped
// SwiGLU.
#include "base/fail.h"
#include "checkpoint/mxfp4.h"
#include "checkpoint/on_demand.h"
#include "models/pre_norm_layer.h"
#include "models/registry.h"

namespace forerun {
namespace {

// Maps an output in the order [all gates, all ups] to its interleaved place.
int stored_output(const std::string& name, int output, int outputs) {
  if (name.find("gate_up") == std::string::npos) return output;
  return output % (outputs / 2) * 2 + output / (outputs / 2);
}

// gpt-oss stores its experts transposed or in MXFP4, and interleaves their gate and up projections. This view
// gives them the usual layout.
class GptOssTensors final : public TensorsView {
 public:
  using TensorsView::TensorsView;

  bool has(const std::string& name) const override {
    return stored_.has(name) || stored_.has(name + "_blocks");
  }

  MatrixSource matrix(const std::string& name, MatrixShape shape) override {
    if (shape.stacked > 0 && stored_.has(name + "_blocks")) return from_mxfp4(name, shape);
    return shape.stacked == 0 || stored_.has_codes(name) ? stored_.matrix(name, shape)
                                                         : transposed(name, shape);
  }

  std::vector<float> array(const std::string& name, const std::vector<std::int64_t>& shape) override {
    const std::vector<float> stored = stored_.array(name, shape);
    std::vector<float> values(stored.size());
    const auto outputs = static_cast<int>(shape.back());
    for (int i = 0; i < std::ssize(values); ++i)
      values[i] = stored[i / outputs * outputs + stored_output(name, i % outputs, outputs)];
    return values;
  }

 private:
  MatrixSource from_mxfp4(const std::string& name, MatrixShape shape) {
    const int rows = shape.rows;
    const int cols = shape.cols;
    if (cols % kMxfp4.span != 0)
      fail("{} is in MXFP4, but config.json gives it {} inputs; fetch both again", name, cols);
    const int spans = cols / kMxfp4.span;
    const RawReader blocks = stored_.raw(name + "_blocks", {shape.stacked, rows, spans, kMxfp4.span / 2});
    const RawReader scales = stored_.raw(name + "_scales", {shape.stacked, rows, spans});
    const CodeReader read = [=](int first, int count, CodeRows out) {
      std::vector<std::uint8_t> pairs(cols / 2);
      std::vector<std::uint8_t> exponents(spans);
      for (int row = first; row < first + count; ++row, out = out.from(cols)) {
        const std::size_t stored = row / rows * rows + stored_output(name, row % rows, rows);
        blocks(stored * pairs.size(), pairs);
        scales(stored * exponents.size(), exponents);
        decode_mxfp4(pairs.data(), exponents.data(), cols, out);
      }
    };
    return {.rows = shape.all_rows(), .cols = cols, .values = widened(read, cols), .codes = {{kMxfp4, read}}};
  }

  // In bf16 an expert is stored as [inputs][outputs], so it is read whole.
  MatrixSource transposed(const std::string& name, MatrixShape shape) {
    const int rows = shape.rows;
    const int cols = shape.cols;
    const RowReader read = stored_.matrix(name, {cols, rows, shape.stacked}).values;
    std::vector<OnDemand<std::vector<Bf16>>::Getter> experts(shape.stacked);
    for (int expert = 0; expert < shape.stacked; ++expert) {
      experts[expert] = experts_.add([=] {
        std::vector<Bf16> values(std::size_t{1} * rows * cols);
        read(expert * cols, cols, values.data());
        return values;
      });
    }
    return {shape.all_rows(), cols, [=](int first, int count, Bf16* out) {
              for (int row = first; row < first + count; ++row) {
                const auto values = experts[row / rows]();
                for (std::size_t at = stored_output(name, row % rows, rows); at < values->size(); at += rows)
                  *out++ = (*values)[at];
              }
            }};
  }

  OnDemand<std::vector<Bf16>> experts_;
};

}  // namespace

using GptOssLayer = PreNormLayer<GqaAttention>;

DecoderSpec read_gpt_oss(const ConfigFields& given) {
  const ConfigFields fields = given.with_defaults(R"({"max_position_embeddings": 131072, "head_dim": 64,
      "attention_bias": true, "sliding_window": 128, "num_local_experts": 128, "num_experts_per_tok": 4,
      "swiglu_limit": 7, "rms_norm_eps": 1e-5, "rope_theta": 150000, "rope_parameters": {"rope_type": "yarn",
      "factor": 32, "truncate": false, "original_max_position_embeddings": 4096}})");
  const DecoderConfig c = read_decoder_config(fields);
  const Gate gate{
      .linear = 1.702F, .limit = static_cast<float>(fields.positive("swiglu_limit")), .offset = 1};
  MoeConfig moe{.routing = read_routing(fields, "num_local_experts"),
                .expert = {.hidden = c.hidden, .intermediate = c.intermediate, .gate = gate, .bias = true},
                .names = {.router = "router"}};
  moe.routing.normalizes = true;

  std::vector<GptOssLayer::Config> layers;
  for (const bool slides : read_layer_types(fields, c.num_layers, "sliding_attention", 2)) {
    GqaConfig attention = read_gqa(fields, c, slides ? fields.count("sliding_window") : 0);
    read_attention_bias(fields, attention);
    attention.has_sinks = true;
    layers.push_back({.norm = c.norm, .attention = attention, .moe = moe});
  }
  DecoderSpec spec = decoder_of<GptOssLayer>(c, layers);
  // The config derived from a GGUF file sets this flag, since GGUF stores the experts in the usual layout.
  if (!fields.flag("has_plain_experts").value_or(false))
    spec.view_tensors = [](Tensors& stored) { return std::make_unique<GptOssTensors>(stored); };
  return spec;
}

}  // namespace forerun
