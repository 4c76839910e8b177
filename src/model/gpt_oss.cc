// gpt-oss: attention sinks, and experts that are stored in a layout of their own, mostly in MXFP4.
#include <algorithm>
#include <map>
#include <mutex>
#include <nlohmann/json.hpp>
#include <thread>

#include "base/fail.h"
#include "model/families.h"

namespace forerun {
namespace {

constexpr int kFp4Span = 32;
// Twice the values of E2M1, plus 12.
constexpr CodeTable kFp4Codes{12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};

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
    if (!stored_.has(name + "_blocks")) return std::nullopt;
    if (cols % kFp4Span != 0)
      fail("{} is in MXFP4, but config.json gives it {} inputs; fetch both again", name, cols);
    const std::size_t spans = cols / kFp4Span;
    const RawReader blocks = stored_.raw(name + "_blocks", {count, rows, cols / kFp4Span, kFp4Span / 2});
    const RawReader scales = stored_.raw(name + "_scales", {count, rows, cols / kFp4Span});
    const auto read = [=](int first, int wanted, CodeRows out) {
      std::vector<std::uint8_t> pairs(cols / 2);
      std::vector<std::uint8_t> exponents(spans);
      for (int row = first; row < first + wanted; ++row, out = out.from(cols)) {
        const std::size_t stored = row / rows * rows + stored_output(name, row % rows, rows);
        blocks(stored * pairs.size(), pairs);
        scales(stored * spans, exponents);
        for (int i = 0; i < cols; ++i) out.codes[i] = kFp4Codes[pairs[i / 2] >> i % 2 * 4 & 15];
        for (int i = 0; i < cols / kLeastSpan; ++i) {
          out.steps[i] = float_from_bits(std::uint32_t{exponents[i * kLeastSpan / kFp4Span]} << 23) / 2;
          out.lows[i] = -12 * out.steps[i];
        }
      }
    };
    return CodedMatrix{{4, kFp4Span, 12, &kFp4Codes}, read};
  }

  // Unrounded, an expert has a row for each input. So each thread keeps the one that it is reading.
  RowReader stack(const std::string& name, int count, int rows, int cols) override {
    if (const auto codes = coded_stack(name, count, rows, cols)) return widened(codes->read, cols);
    struct Held {
      std::mutex mutex;
      std::map<std::thread::id, std::pair<int, std::vector<Bf16>>> by_thread;
    };
    return [=, read = stored_.stack(name, count, cols, rows), held = std::make_shared<Held>()](
               int first, int wanted, Bf16* out) {
      std::unique_lock lock(held->mutex);
      auto& [expert, values] = held->by_thread[std::this_thread::get_id()];
      lock.unlock();
      for (int row = first; row < first + wanted; ++row) {
        if (values.empty() || expert != row / rows) {
          values.resize(std::size_t{1} * rows * cols);
          read((expert = row / rows) * cols, cols, values.data());
        }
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
};

}  // namespace

void read_gpt_oss(const Fields& fields, ModelConfig& config) {
  config.qkv_bias = config.output_bias = fields.flag("attention_bias").value_or(true);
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
