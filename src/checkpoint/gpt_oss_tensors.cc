// gpt-oss stores its experts transposed or in MXFP4, and interleaves their gate and up projections.
#include "base/fail.h"
#include "checkpoint/mxfp4.h"
#include "checkpoint/on_demand.h"
#include "checkpoint/tensors.h"

namespace forerun {
namespace {

// Maps an output in the order [all gates, all ups] to its interleaved place.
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

std::unique_ptr<Tensors> view_gpt_oss_experts(Tensors& stored) {
  return std::make_unique<GptOssTensors>(stored);
}

}  // namespace forerun
