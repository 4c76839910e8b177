// A view that refuses weights which are not finite.
#include <span>
#include <utility>

#include "base/fail.h"
#include "checkpoint/finite.h"
#include "checkpoint/tensors.h"

namespace forerun {
namespace {

void require_finite_values(bool are_finite, const std::string& name) {
  if (!are_finite)
    fail("{} holds values that are not finite; the weights are damaged, so fetch or convert them again",
         name);
}

class FiniteTensors final : public TensorsView {
 public:
  using TensorsView::TensorsView;

  RowReader matrix(const std::string& name, int rows, int cols) override {
    return checked(name, cols, stored_.matrix(name, rows, cols));
  }

  RowReader stack(const std::string& name, int count, int rows, int cols) override {
    return checked(name, cols, stored_.stack(name, count, rows, cols));
  }

  ByteReader byte_rows(const std::string& name, int rows, int cols) override {
    return [name, cols, format = format_of(name, cols), read = stored_.byte_rows(name, rows, cols)](
               int first, int count, std::uint8_t* bytes, float* scales) {
      read(first, count, bytes, scales);
      const std::span values(bytes, std::size_t{1} * count * cols);
      require_finite_values(
          are_finite(std::span(scales, std::size_t{1} * count * scales_in_row(format, cols))) &&
              (format != Precision::kFp8 || are_finite("F8_E4M3", std::as_bytes(values))),
          name);
    };
  }

  std::optional<CodedMatrix> coded_matrix(const std::string& name, int rows, int cols) override {
    return checked(name, cols, stored_.coded_matrix(name, rows, cols));
  }

  std::optional<CodedMatrix> coded_stack(const std::string& name, int count, int rows, int cols) override {
    return checked(name, cols, stored_.coded_stack(name, count, rows, cols));
  }

  std::optional<LoraTerm> lora(const std::string& name, int rows, int cols) override {
    std::optional<LoraTerm> term = stored_.lora(name, rows, cols);
    require_finite_values(!term || (are_finite(term->a) && are_finite(term->b) && are_finite(term->gains)),
                          "the adapter of " + name);
    return term;
  }

  std::vector<float> vector(const std::string& name, int size) override {
    return checked(name, stored_.vector(name, size));
  }

  std::vector<float> array(const std::string& name, const std::vector<std::int64_t>& shape) override {
    return checked(name, stored_.array(name, shape));
  }

 private:
  static RowReader checked(const std::string& name, int cols, RowReader read) {
    return [name, cols, read = std::move(read)](int first, int count, Bf16* rows) {
      read(first, count, rows);
      require_finite_values(are_finite(std::span(rows, std::size_t{1} * count * cols)), name);
    };
  }

  static std::optional<CodedMatrix> checked(const std::string& name, int cols,
                                            std::optional<CodedMatrix> codes) {
    if (!codes) return codes;
    codes->read = [name, cols, read = codes->read](int first, int count, CodeRows rows) {
      read(first, count, rows);
      const std::size_t spans = std::size_t{1} * count * cols / kLeastSpan;
      require_finite_values(
          are_finite(std::span(rows.steps, spans)) && are_finite(std::span(rows.lows, spans)), name);
    };
    return codes;
  }

  static std::vector<float> checked(const std::string& name, std::vector<float> values) {
    require_finite_values(are_finite(values), name);
    return values;
  }
};

}  // namespace

std::unique_ptr<Tensors> require_finite(Tensors& tensors) { return std::make_unique<FiniteTensors>(tensors); }

}  // namespace forerun
