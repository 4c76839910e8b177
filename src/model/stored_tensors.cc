#include <fmt/ranges.h>

#include <algorithm>
#include <numeric>
#include <set>
#include <span>

#include "base/fail.h"
#include "io/safetensors.h"
#include "model/tensors.h"

namespace forerun {
namespace {

class StoredTensors final : public Tensors {
 public:
  StoredTensors(const std::filesystem::path& folder, Role role, Notify notify)
      : folder_(folder.string()),
        checkpoint_(folder, /*or_torch_archive=*/role == Role::kDrafter),
        role_(role),
        notify_(std::move(notify)) {}

  bool has(const std::string& name) const override { return checkpoint_.find(name) != nullptr; }

  RowReader matrix(const std::string& name, int rows, int cols) override {
    if (role_ == Role::kDrafter && has(name + "_scale")) return scaled_matrix(name, rows, cols);
    const StoredTensor& tensor = take(name, {rows, cols});
    if (role_ == Role::kTarget && tensor.dtype != "BF16" && !std::exchange(told_of_rounding_, true)) {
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
    const StoredTensor* found = checkpoint_.find(name);
    std::vector<std::int64_t> shape(found == nullptr ? 1 : std::max<std::size_t>(found->shape.size(), 1),
                                    1);  // [1, 1, size] is one too
    shape.back() = size;
    return array(name, shape);
  }

  std::vector<float> array(const std::string& name, const std::vector<std::int64_t>& shape) override {
    return read_floats(take(name, shape), 0,
                       std::reduce(shape.begin(), shape.end(), std::int64_t{1}, std::multiplies()));
  }

  std::vector<std::int64_t> integers(const std::string& name) override {
    const StoredTensor* found = checkpoint_.find(name);
    std::vector<std::int64_t> values(found == nullptr ? 0 : found->bytes / sizeof(std::int64_t));
    checkpoint_.read(take(name, {std::ssize(values)}, {"I64"}), 0, std::as_writable_bytes(std::span(values)));
    return values;
  }

  void account_for_the_rest() const override {
    std::vector<std::string> unused;
    for (const std::string& name : checkpoint_.names()) {
      if (taken_.contains(name) || name.ends_with("rotary_emb.inv_freq") || name == "t2d") continue;
      if (role_ == Role::kDrafter || name.starts_with("model.layers.")) {
        fail("{}: the weights have {}, for which config.json has no place; they belong to different models",
             folder_, name);
      }
      unused.push_back(name);
    }
    if (!unused.empty())
      notify_(fmt::format("{} stored tensors are not used, such as {}", unused.size(), unused[0]));
  }

 private:
  RowReader scaled_matrix(const std::string& name, int rows, int cols) {
    const StoredTensor& tensor = take(name, {rows, cols}, {"I8"});
    return [this, &tensor, cols, scales = read_floats(take(name + "_scale", {rows, 1}), 0, rows)](
               int first, int count, Bf16* out) {
      std::vector<std::int8_t> steps(std::size_t{1} * count * cols);
      checkpoint_.read(tensor, std::size_t{1} * first * cols, std::as_writable_bytes(std::span(steps)));
      for (std::size_t i = 0; i < steps.size(); ++i)
        out[i] = to_bf16(scales[first + i / cols] * static_cast<float>(steps[i]));
    };
  }

  const StoredTensor& take(const std::string& name, const std::vector<std::int64_t>& shape,
                           const std::set<std::string>& types = {"BF16", "F16", "F32"}) {
    const StoredTensor* tensor = checkpoint_.find(name);
    if (tensor == nullptr)
      fail("{}: the weights lack {}, which config.json calls for; fetch both again", folder_, name);
    if (!types.contains(tensor->dtype)) {
      fail("{}: {} is stored as {}; use weights that have it as {}", folder_, name, tensor->dtype,
           fmt::join(types, " or "));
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
  Role role_;
  Notify notify_;
  std::set<std::string> taken_;
  bool told_of_rounding_ = false;
};

}  // namespace

std::unique_ptr<Tensors> open_stored_tensors(const std::filesystem::path& folder, Role role,
                                             const Notify& notify) {
  return std::make_unique<StoredTensors>(folder, role, notify);
}

}  // namespace forerun
