#include <fmt/ranges.h>

#include <algorithm>
#include <set>
#include <span>

#include "base/fail.h"
#include "io/safetensors.h"
#include "model/tensors.h"

namespace forerun {
namespace {

class StoredTensors final : public Tensors {
 public:
  StoredTensors(const std::filesystem::path& folder, Notify notify)
      : folder_(folder.string()), checkpoint_(folder), notify_(std::move(notify)) {}

  bool has(const std::string& name) const override { return checkpoint_.find(name) != nullptr; }

  RowReader matrix(const std::string& name, int rows, int cols) override {
    const StoredTensor& tensor = take(name, {rows, cols});
    if (tensor.dtype != "BF16" && !std::exchange(told_of_rounding_, true)) {
      notify_(fmt::format("the weights are stored as {}, and rounded to bf16",
                          tensor.dtype == "F16" ? "fp16" : "fp32"));
    }
    return [this, &tensor, cols](int first, int count, Bf16* out) {
      const std::size_t start = std::size_t{1} * first * cols;
      const std::span target(out, std::size_t{1} * count * cols);
      if (tensor.dtype == "BF16")
        return checkpoint_.read(tensor, start * sizeof(Bf16), std::as_writable_bytes(target));
      std::ranges::transform(read_floats(tensor, start, target.size()), out, to_bf16);
    };
  }

  std::vector<float> vector(const std::string& name, int size) override {
    return read_floats(take(name, {size}), 0, size);
  }

  void account_for_the_rest() const override {
    std::vector<std::string> unused;
    for (const std::string& name : checkpoint_.names()) {
      if (taken_.contains(name) || name.ends_with("rotary_emb.inv_freq")) continue;
      if (name.starts_with("model.layers.")) {
        fail("{}: the weights have {}, for which config.json has no place; they belong to different models",
             folder_, name);
      }
      unused.push_back(name);
    }
    if (!unused.empty())
      notify_(fmt::format("{} stored tensors are not used, such as {}", unused.size(), unused[0]));
  }

 private:
  const StoredTensor& take(const std::string& name, const std::vector<std::int64_t>& shape) {
    const StoredTensor* tensor = checkpoint_.find(name);
    if (tensor == nullptr)
      fail("{}: the weights lack {}, which config.json calls for; fetch both again", folder_, name);
    if (tensor->dtype != "BF16" && tensor->dtype != "F16" && tensor->dtype != "F32") {
      fail("{}: {} is stored as {}; use a model in bf16, fp16 or fp32", folder_, name, tensor->dtype);
    }
    if (tensor->shape != shape) {
      fail("{}: {} has the shape [{}], but config.json implies [{}]; they belong to different models",
           folder_, name, fmt::join(tensor->shape, ", "), fmt::join(shape, ", "));
    }
    taken_.insert(name);
    return *tensor;
  }

  std::vector<float> read_floats(const StoredTensor& tensor, std::size_t start, std::size_t count) const {
    std::vector<float> values(count);
    if (tensor.dtype == "F32") {
      checkpoint_.read(tensor, start * sizeof(float), std::as_writable_bytes(std::span(values)));
      return values;
    }
    std::vector<std::uint16_t> halves(count);
    checkpoint_.read(tensor, start * sizeof(std::uint16_t), std::as_writable_bytes(std::span(halves)));
    const bool ieee = tensor.dtype == "F16";
    std::ranges::transform(halves, values.begin(),
                           [=](std::uint16_t half) { return ieee ? half_to_float(half) : to_float({half}); });
    return values;
  }

  std::string folder_;
  Checkpoint checkpoint_;
  Notify notify_;
  std::set<std::string> taken_;
  bool told_of_rounding_ = false;
};

}  // namespace

std::unique_ptr<Tensors> open_stored_tensors(const std::filesystem::path& folder, const Notify& notify) {
  return std::make_unique<StoredTensors>(folder, notify);
}

}  // namespace forerun
