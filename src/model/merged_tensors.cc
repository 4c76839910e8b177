// A checkpoint with an adapter merged into it.
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <set>
#include <utility>

#include "base/fail.h"
#include "model/adapter.h"
#include "model/on_demand.h"

namespace forerun {
namespace {

// What an adapter adds to a matrix. No row's arithmetic depends on the rows that are read with it.
class LowRank {
 public:
  LowRank(const Checkpoint& file, const Adapter::Change& change, int rows, int cols)
      : rank_(change.rank), cols_(cols), left_(rank_ * rows), right_(rank_ * round_up(cols, kPanel)) {
    const bool turned = change.is_transposed;
    const std::vector<float> left = file.floats(turned ? *change.a : *change.b, 0, rank_ * rows);
    const std::vector<float> right = file.floats(turned ? *change.b : *change.a, 0, rank_ * cols);
    for (std::size_t k = 0; k < rank_; ++k) {
      for (int row = 0; row < rows; ++row)
        left_[row * rank_ + k] = change.scale * left[turned ? k * rows + row : row * rank_ + k];
      for (int col = 0; col < cols; ++col)
        right_[(col / kPanel * rank_ + k) * kPanel + col % kPanel] =
            right[turned ? col * rank_ + k : k * cols + col];
    }
    if (change.magnitudes != nullptr) magnitudes_ = file.floats(*change.magnitudes, 0, rows);
  }

  void add_to(int first, int count, float* rows) const {
    for (int start = 0; start < cols_; start += kPanel) {
      for (std::int64_t row = 0; row < count; ++row)
        add_panel(&left_[(first + row) * rank_], &right_[start * rank_], rows + row * cols_ + start,
                  std::min(kPanel, cols_ - start));
    }
    for (std::int64_t row = 0; row < count && !magnitudes_.empty(); ++row) {
      const std::span values(rows + row * cols_, cols_);
      double squares = 0;
      for (const double value : values) squares += value * value;
      const auto factor = static_cast<float>(squares > 0 ? magnitudes_[first + row] / std::sqrt(squares) : 0);
      for (float& value : values) value *= factor;
    }
  }

 private:
  static constexpr int kPanel = 32;  // so many sums stay in the registers of any CPU

  void add_panel(const float* left, const float* right, float* out, int width) const {
    using Quad = float __attribute__((vector_size(16)));
    Quad sums[kPanel / 4] = {};
    for (std::size_t k = 0; k < rank_; ++k) {
#pragma GCC unroll 8
      for (Quad& sum : sums) {
        Quad values;
        std::memcpy(&values, right, sizeof values);
        sum += left[k] * values;
        right += 4;
      }
    }
    std::array<float, kPanel> added;
    std::memcpy(added.data(), sums, sizeof sums);
    for (int i = 0; i < width; ++i) out[i] += added[i];
  }

  std::size_t rank_;
  int cols_;
  std::vector<float> left_;   // [rows, rank]
  std::vector<float> right_;  // [panels, rank, kPanel]
  std::vector<float> magnitudes_;
};

class MergedTensors final : public TensorsView {
 public:
  MergedTensors(std::unique_ptr<Tensors> base, const std::filesystem::path& folder, const Notify& notify)
      : TensorsView(*base), base_(std::move(base)), adapter_(folder, notify), notify_(each_once(notify)) {
    untie();
    for (const auto& [name, change] : adapter_.changes) {
      if (!has(name)) refuse_as_placeless(name);
    }
  }

  bool has(const std::string& name) const override { return stored_.has(source_of(name)); }

  RowReader matrix(const std::string& name, int rows, int cols) override {
    const Adapter::Change* change = take(name);
    if (change == nullptr) return stored_.matrix(source_of(name), rows, cols);
    ExactMatrix base = stored_.exact_matrix(source_of(name), rows, cols);
    if (base.is_quantised)
      notify_("the quantised layers that the adapter changes are widened to bf16; --quant rounds them again");
    check(name, "copy", change->saved, {rows, cols});
    if (change->saved != nullptr) base.read = float_rows(adapter_.file, *change->saved, cols);
    if (change->a == nullptr) return in_bf16(std::move(base.read), cols);
    check(name, "lora_A", change->a, {change->rank, change->is_transposed ? rows : cols});
    check(name, "lora_B", change->b, {change->is_transposed ? cols : rows, change->rank});
    check(name, "lora_magnitude_vector", change->magnitudes, {rows});
    const auto merge = [read = std::move(base.read), factors = factors_.add([this, change, rows, cols] {
      return LowRank(adapter_.file, *change, rows, cols);
    })](int first, int count, float* out) {
      read(first, count, out);
      factors()->add_to(first, count, out);
    };
    return in_bf16(merge, cols);
  }

  Precision format_of(const std::string& name, int cols) const override {
    return changes(name) ? Precision::kBf16 : stored_.format_of(source_of(name), cols);
  }
  ByteReader byte_rows(const std::string& name, int rows, int cols) override {
    return stored_.byte_rows(source_of(name), rows, cols);
  }
  std::optional<CodedMatrix> coded_matrix(const std::string& name, int rows, int cols) override {
    return changes(name) ? std::nullopt : stored_.coded_matrix(source_of(name), rows, cols);
  }

  std::vector<float> vector(const std::string& name, int size) override {
    return or_saved(name, {size}, stored_.vector(name, size));
  }
  std::vector<float> array(const std::string& name, const std::vector<std::int64_t>& shape) override {
    return or_saved(name, shape, stored_.array(name, shape));
  }

  void set_aside(const std::string& prefix) override {
    stored_.set_aside(prefix);
    for (const auto& [name, change] : adapter_.changes) {
      if (name.starts_with(prefix)) taken_.insert(name);
    }
  }
  void replace(std::vector<NamedTensor>&& tensors) override {
    for (const std::string& name : adapter_.file.names()) adapter_.file.check_still_there(name);
    stored_.replace(std::move(tensors));
  }
  void account_for_the_rest() const override {
    stored_.account_for_the_rest();
    for (const auto& [name, change] : adapter_.changes) {
      if (!taken_.contains(name)) refuse_as_placeless(name);
    }
  }

 private:
  // An adapter changes each of two tied tables by itself, so the one that is not stored starts as the other.
  void untie() {
    std::string kept = "model.embed_tokens.weight";
    std::string missing = "lm_head.weight";
    if (!stored_.has(kept)) std::swap(kept, missing);
    if (stored_.has(missing) || (!changes(kept) && !changes(missing))) return;
    copy_ = {missing, kept};
    for (const auto& [from, to] : {copy_, {kept, missing}}) {
      if (!changes(from) || !adapter_.changes[from].saved_as_base) continue;
      if (Adapter::Change& other = adapter_.changes[to]; other.saved == nullptr)
        other.saved = adapter_.changes[from].saved;
    }
  }

  std::string source_of(const std::string& name) const { return name == copy_.first ? copy_.second : name; }
  bool changes(const std::string& name) const { return adapter_.changes.contains(name); }

  const Adapter::Change* take(const std::string& name) {
    if (!changes(name)) return nullptr;
    taken_.insert(name);
    return &adapter_.changes.at(name);
  }

  std::vector<float> or_saved(const std::string& name, const std::vector<std::int64_t>& shape,
                              std::vector<float> values) {
    const Adapter::Change* change = take(name);
    if (change == nullptr) return values;
    if (change->a != nullptr) refuse_as_placeless(name);
    check(name, "copy", change->saved, shape);
    return adapter_.file.floats(*change->saved, 0, values.size());
  }

  void check(const std::string& name, const char* part, const StoredTensor* tensor,
             const std::vector<std::int64_t>& shape) const {
    if (tensor == nullptr || tensor->shape == shape) return;
    fail(
        "{}: the adapter's {} of {} has the shape [{}], but the model and {} imply [{}], so it is for "
        "another model; run it with the one that it was trained on",
        adapter_.folder, part, name, fmt::join(tensor->shape, ", "), kAdapterConfigFile,
        fmt::join(shape, ", "));
  }

  [[noreturn]] void refuse_as_placeless(const std::string& name) const {
    fail(
        "{}: the adapter changes {}, for which the model has no place, so it is for another model; run it "
        "with the one that it was trained on",
        adapter_.folder, name);
  }

  std::unique_ptr<Tensors> base_;
  Adapter adapter_;
  Notify notify_;
  std::pair<std::string, std::string> copy_;  // a table that is not stored, and the one that it is tied to
  std::set<std::string> taken_;
  OnDemand<LowRank> factors_;
};

}  // namespace

std::unique_ptr<Tensors> merge_adapter(std::unique_ptr<Tensors> base, const std::filesystem::path& folder,
                                       const Notify& notify) {
  return std::make_unique<MergedTensors>(std::move(base), folder, notify);
}

}  // namespace forerun
