// A checkpoint with an adapter. The tensors that the adapter saved whole replace the model's; its low-rank
// factors stay apart, as LoraTerms.
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <set>
#include <utility>

#include "base/fail.h"
#include "base/thread_pool.h"
#include "checkpoint/adapter.h"
#include "checkpoint/stored_files.h"

namespace forerun {
namespace {

// Scales a LoRA factor and rounds it to bf16. If `is_transposed`, `values` is [cols][rows].
std::vector<Bf16> as_factor(const std::vector<float>& values, int rows, bool is_transposed, float scale) {
  std::vector<Bf16> factor(values.size());
  const std::size_t cols = values.size() / rows;
  for (std::size_t row = 0; std::cmp_less(row, rows); ++row) {
    for (std::size_t col = 0; col < cols; ++col)
      factor[row * cols + col] = to_bf16(scale * values[is_transposed ? col * rows + row : row * cols + col]);
  }
  return factor;
}

// DoRA's gains: the factors that scale each row of W + B A to its trained norm, which `lengths` gives.
std::vector<float> dora_gains(const LoraTerm& term, const RowReader& read_base, std::vector<float> lengths,
                              int threads) {
  constexpr int kRows = 64;
  constexpr int kCols = 16;  // a fixed count, so that the compiler keeps their sums in vector registers
  const int stride = round_up(term.inputs, kCols);
  std::vector<float> a(std::size_t{1} * term.rank * stride);
  for (std::size_t i = 0; i < term.a.size(); ++i)
    a[i / term.inputs * stride + i % term.inputs] = to_float(term.a[i]);
  ThreadPool(threads).for_each(ceil_div(term.outputs, kRows), [&](int item, int) {
    const int count = std::min(kRows, term.outputs - item * kRows);
    std::vector<Bf16> base(std::size_t{1} * count * term.inputs);
    read_base(item * kRows, count, base.data());
    for (int row = 0; row < count; ++row) {
      const int output = item * kRows + row;
      double squares = 0;
      for (int first = 0; first < term.inputs; first += kCols) {
        float sums[kCols] = {};
        for (int k = 0; k < term.rank; ++k) {
          const float b = to_float(term.b[std::size_t{1} * output * term.rank + k]);
          for (int i = 0; i < kCols; ++i) sums[i] += b * a[k * stride + first + i];
        }
        for (int i = 0; i < std::min(kCols, term.inputs - first); ++i) {
          const double value = sums[i] + to_float(base[row * term.inputs + first + i]);
          squares += value * value;
        }
      }
      lengths[output] = squares > 0 ? static_cast<float>(lengths[output] / std::sqrt(squares)) : 0;
    }
  });
  return lengths;
}

class AdaptedTensors final : public TensorsView {
 public:
  AdaptedTensors(std::unique_ptr<Tensors> base, const std::filesystem::path& folder, const Notify& notify,
                 int threads)
      : TensorsView(*base), base_(std::move(base)), adapter_(folder, notify, base_.get()), threads_(threads) {
    untie();
    if (is_random()) return;  // there are no headers, so names and shapes are checked as the model loads
    for (const auto& [name, change] : adapter_.changes) {
      if (!has(name)) refuse_unknown_tensor(name);
      const std::vector<std::int64_t> shape = stored_.shape_of(source_of(name));
      if (shape.size() == 2 && (change.saved == nullptr || change.saved->shape.size() == 2))
        check_shapes(name, change, shape[0], shape[1]);
    }
  }

  bool has(const std::string& name) const override {
    // Random experts come in either layout, and an adapter changes only those that are not stacked.
    if (is_random() && name.ends_with("experts.gate_up_proj")) {
      const std::string experts = name.substr(0, name.rfind('.') + 1);
      const auto next = adapter_.changes.lower_bound(experts);
      if (next != adapter_.changes.end() && next->first.starts_with(experts)) return false;
    }
    return stored_.has(source_of(name));
  }

  MatrixSource matrix(const std::string& name, MatrixShape shape) override {
    MatrixSource source = stored_.matrix(source_of(name), shape);
    const Adapter::Change* change = shape.stacked == 0 ? take(name) : nullptr;
    if (change == nullptr) return source;
    check_shapes(name, *change, shape.rows, shape.cols);
    if (change->saved != nullptr)
      source = {shape.rows, shape.cols, bf16_rows(adapter_.file, *change->saved, shape.cols)};
    if (change->a != nullptr) source.lora.push_back(lora_of(*change, source));
    return source;
  }

  std::vector<float> vector(const std::string& name, int size) override {
    return or_saved(name, {size}, stored_.vector(name, size));
  }
  std::vector<float> array(const std::string& name, const std::vector<std::int64_t>& shape) override {
    return or_saved(name, shape, stored_.array(name, shape));
  }

  void ignore(const std::string& prefix) override {
    stored_.ignore(prefix);
    for (const auto& [name, change] : adapter_.changes) {
      if (name.starts_with(prefix)) taken_.insert(name);
    }
  }
  void replace(std::vector<NamedTensor>&& tensors) override {
    for (const std::string& name : adapter_.file.names()) adapter_.file.check_still_there(name);
    stored_.replace(std::move(tensors));
  }
  void check_unused() const override {
    stored_.check_unused();
    for (const auto& [name, change] : adapter_.changes) {
      if (!taken_.contains(name)) refuse_unknown_tensor(name);
    }
  }

 private:
  // An adapter changes a tied embedding and LM head separately, so the one that is not stored becomes a copy.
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

  LoraTerm lora_of(const Adapter::Change& change, const MatrixSource& base) const {
    const bool is_transposed = change.is_transposed;
    const auto read = [&](const StoredTensor* factor, std::size_t size) {
      return adapter_.file.floats(*factor, 0, size * change.rank);
    };
    LoraTerm term{
        .outputs = base.rows,
        .inputs = base.cols,
        .rank = change.rank,
        .a = as_factor(read(is_transposed ? change.b : change.a, base.cols), change.rank, is_transposed, 1),
        .b = as_factor(read(is_transposed ? change.a : change.b, base.rows), base.rows, is_transposed,
                       change.scale)};
    if (change.magnitudes != nullptr)
      term.gains =
          dora_gains(term, base.values, adapter_.file.floats(*change.magnitudes, 0, base.rows), threads_);
    return term;
  }

  const Adapter::Change* take(const std::string& name) {
    if (!changes(name)) return nullptr;
    taken_.insert(name);
    return &adapter_.changes.at(name);
  }

  std::vector<float> or_saved(const std::string& name, const std::vector<std::int64_t>& shape,
                              std::vector<float> values) {
    const Adapter::Change* change = take(name);
    if (change == nullptr) return values;
    if (change->a != nullptr && shape.size() > 2)
      fail(
          "{}: LoRA is not supported for the convolution {}; use a model that PEFT has merged the adapter "
          "into",
          adapter_.folder, name);
    if (change->a != nullptr) refuse_unknown_tensor(name);
    check(name, "copy", change->saved, shape);
    return adapter_.file.floats(*change->saved, 0, values.size());
  }

  void check_shapes(const std::string& name, const Adapter::Change& change, std::int64_t rows,
                    std::int64_t cols) const {
    check(name, "copy", change.saved, {rows, cols});
    check(name, "lora_A", change.a, {change.rank, change.is_transposed ? rows : cols});
    check(name, "lora_B", change.b, {change.is_transposed ? cols : rows, change.rank});
    check(name, "lora_magnitude_vector", change.magnitudes, {rows});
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

  [[noreturn]] void refuse_unknown_tensor(const std::string& name) const {
    fail(
        "{}: the adapter changes {}, for which the model has no place, so it is for another model; run it "
        "with the one that it was trained on",
        adapter_.folder, name);
  }

  std::unique_ptr<Tensors> base_;
  Adapter adapter_;
  int threads_;
  std::pair<std::string, std::string> copy_;  // a table that is not stored, and the one that it is tied to
  std::set<std::string> taken_;
};

}  // namespace

std::unique_ptr<Tensors> apply_adapter(std::unique_ptr<Tensors> base, const std::filesystem::path& folder,
                                       const Notify& notify, int threads) {
  return std::make_unique<AdaptedTensors>(std::move(base), folder, notify, threads);
}

}  // namespace forerun
