// gpt-oss: attention sinks, and experts that are stored in a layout of their own, mostly in MXFP4.
#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/fail.h"
#include "models/families.h"
#include "checkpoint/mxfp4.h"
#include "checkpoint/on_demand.h"

namespace forerun {
namespace {

// In the first product, gates and the values that they gate take turns.
int stored_output(const std::string& name, int output, int outputs) {
  if (name.find("gate_up") == std::string::npos) return output;
  return output % (outputs / 2) * 2 + output / (outputs / 2);
}

class GptOssTensors final : public TensorsView {
 public:
  using TensorsView::TensorsView;

  bool has(const std::string& name) const override {
    return stored_.has(name) || stored_.has(name + "_blocks");
  }

  std::optional<CodedMatrix> coded_stack(const std::string& name, int count, int rows, int cols) override {
    if (!stored_.has(name + "_blocks")) return stored_.coded_stack(name, count, rows, cols);
    if (cols % kMxfp4.span != 0)
      fail("{} is in MXFP4, but config.json gives it {} inputs; fetch both again", name, cols);
    const std::size_t spans = cols / kMxfp4.span;
    const RawReader blocks =
        stored_.raw(name + "_blocks", {count, rows, cols / kMxfp4.span, kMxfp4.span / 2});
    const RawReader scales = stored_.raw(name + "_scales", {count, rows, cols / kMxfp4.span});
    const auto read = [=](int first, int wanted, CodeRows out) {
      std::vector<std::uint8_t> pairs(cols / 2);
      std::vector<std::uint8_t> exponents(spans);
      for (int row = first; row < first + wanted; ++row, out = out.from(cols)) {
        const std::size_t stored = row / rows * rows + stored_output(name, row % rows, rows);
        blocks(stored * pairs.size(), pairs);
        scales(stored * spans, exponents);
        decode_mxfp4(pairs.data(), exponents.data(), cols, out);
      }
    };
    return CodedMatrix{kMxfp4, read};
  }

  // Unrounded, an expert has a row for each input. So it is read whole.
  RowReader stack(const std::string& name, int count, int rows, int cols) override {
    if (const auto codes = coded_stack(name, count, rows, cols)) return widened(codes->read, cols);
    const RowReader read = stored_.stack(name, count, cols, rows);
    std::vector<OnDemand<std::vector<Bf16>>::Getter> experts(count);
    for (int expert = 0; expert < count; ++expert) {
      experts[expert] = experts_.add([=] {
        std::vector<Bf16> values(std::size_t{1} * rows * cols);
        read(expert * cols, cols, values.data());
        return values;
      });
    }
    return [=](int first, int wanted, Bf16* out) {
      for (int row = first; row < first + wanted; ++row) {
        const auto held = experts[row / rows]();
        const std::vector<Bf16>& values = *held;
        for (std::size_t at = stored_output(name, row % rows, rows); at < values.size(); at += rows)
          *out++ = values[at];
      }
    };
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
  OnDemand<std::vector<Bf16>> experts_;
};

}  // namespace

const char kGptOssDefaults[] = R"({"rms_norm_eps": 1e-5, "rope_theta": 150000, "rope_parameters": {
  "rope_type": "yarn", "factor": 32, "truncate": false, "original_max_position_embeddings": 4096}})";

void read_gpt_oss(const Fields& fields, ModelConfig& config) {
  read_attention_bias(fields, config, true);
  config.has_sinks = true;
  config.gate = {
      .linear = 1.702F, .limit = static_cast<float>(fields.positive("swiglu_limit", 7)), .offset = 1};
  config.experts = {.routing = read_choice(fields, "num_local_experts", 128, 4),
                    .inner = config.inner,
                    .has_linear_biases = true,
                    .names = {.router = "mlp.router"}};
  config.experts.routing.normalizes = true;
  const std::vector<bool> slides = layers_of_type(fields, config, "sliding_attention", 2);
  for (std::size_t i = 0; i < slides.size(); ++i)
    config.layers[i] = {.window = slides[i] ? fields.count("sliding_window", 128) : 0, .has_experts = true};
  if (fields.flag("has_plain_experts").value_or(false)) return;  // as a GGUF file has
  config.view = [](Tensors& stored) -> std::unique_ptr<Tensors> {
    return std::make_unique<GptOssTensors>(stored);
  };
}

}  // namespace forerun
