// A checkpoint as one rank sees it. A product that widens the stream is cut by its outputs, and the one that
// follows it by its inputs.
#include <algorithm>
#include <utility>

#include "model/shard.h"

namespace forerun {
namespace {

// Reads whole rows, and keeps `cols` of each.
template <class T, class Read>
void read_columns(Slice cols, int count, T* out, Read read) {
  if (cols.count == cols.whole) return read(out);
  std::vector<T> rows(std::size_t{1} * count * cols.whole);
  read(rows.data());
  for (std::size_t row = 0; std::cmp_less(row, count); ++row)
    std::copy_n(&rows[row * cols.whole + cols.first], cols.count, out + row * cols.count);
}

class ShardTensors final : public Tensors {
 public:
  ShardTensors(Tensors& whole, const Shard& shard, Notify notify)
      : whole_(whole), shard_(shard), notify_(std::move(notify)) {}

  bool has(const std::string& name) const override { return whole_.has(name); }

  RowReader matrix(const std::string& name, int rows, int cols) override {
    const Slice outputs = widen(outputs_of(name), rows);
    const Slice inputs = widen(inputs_of(name), cols);
    if (splits_fp8_blocks(name, inputs))
      notify_("FP8 weights that the layout cuts within their blocks are widened to bf16");
    return [=, read = whole_.matrix(name, outputs.whole, inputs.whole)](int first, int count, Bf16* out) {
      read_columns(inputs, count, out, [&](Bf16* to) { read(outputs.first + first, count, to); });
    };
  }

  Precision format_of(const std::string& name, int cols) const override {
    const Slice inputs = widen(inputs_of(name), cols);
    return splits_fp8_blocks(name, inputs) ? Precision::kBf16 : whole_.format_of(name, inputs.whole);
  }

  ByteReader byte_rows(const std::string& name, int rows, int cols) override {
    const Slice outputs = widen(outputs_of(name), rows);
    const Slice inputs = widen(inputs_of(name), cols);
    const Precision format = format_of(name, cols);
    const Slice scales{format == Precision::kFp8 ? inputs.first / kFp8Inputs : 0, scales_in_row(format, cols),
                       scales_in_row(format, inputs.whole)};
    return [=, read = whole_.byte_rows(name, outputs.whole, inputs.whole)](
               int first, int count, std::uint8_t* out, float* out_scales) {
      read_columns(scales, count, out_scales, [&](float* all_scales) {
        read_columns(inputs, count, out,
                     [&](std::uint8_t* to) { read(outputs.first + first, count, to, all_scales); });
      });
    };
  }

  // Of experts: their gates and the values that those gate, or their second products.
  RowReader stack(const std::string& name, int, int rows, int cols) override {
    const bool is_first = name.ends_with("gate_up_proj") || name.ends_with("input_linear.weight");
    const int halves = is_first ? 2 : 1;
    const Slice outputs = is_first ? shard_.expert_inner : Slice{0, rows, rows};
    const Slice inputs = is_first ? Slice{0, cols, cols} : shard_.expert_inner;
    return [=, experts = shard_.experts,
            read = whole_.stack(name, shard_.experts.whole, halves * outputs.whole, inputs.whole)](
               int first, int count, Bf16* out) {
      for (int row = first, own = 0; row < first + count;
           row += own, out += std::int64_t{own} * inputs.count) {
        own = std::min(first + count - row, outputs.count - row % outputs.count);
        const int stored = (experts.first * halves + row / outputs.count) * outputs.whole + outputs.first +
                           row % outputs.count;
        read_columns(inputs, own, out, [&](Bf16* to) { read(stored, own, to); });
      }
    };
  }

  std::vector<float> vector(const std::string& name, int size) override {
    const Slice outputs = widen(outputs_of(name), size);
    const std::vector<float> values = whole_.vector(name, outputs.whole);
    if (inputs_of(name) && !shard_.adds_biases) return std::vector<float>(size);
    return {values.begin() + outputs.first, values.begin() + outputs.first + size};
  }

  std::vector<float> array(const std::string& name, const std::vector<std::int64_t>& shape) override {
    return whole_.array(name, shape);
  }
  std::vector<std::int64_t> integers(const std::string& name) override { return whole_.integers(name); }
  void account_for_the_rest() const override { whole_.account_for_the_rest(); }
  void set_aside(const std::string& prefix) override { whole_.set_aside(prefix); }

 private:
  static bool names(const std::string& name, const char* part) {
    return name.find(part) != std::string::npos;
  }

  // From heads to their `count` elements.
  static Slice widen(std::optional<Slice> slice, int count) {
    if (!slice) return {0, count, count};
    const int unit = count / slice->count;
    return {slice->first * unit, count, slice->whole * unit};
  }

  Slice inner_of(const std::string& name) const {
    return names(name, "shared_experts.") ? shard_.shared_inner
           : names(name, "experts.")      ? shard_.expert_inner
                                          : shard_.inner;
  }

  std::optional<Slice> outputs_of(const std::string& name) const {
    if (names(name, ".q_proj.") || names(name, ".q_b_proj.") || names(name, ".kv_b_proj."))
      return shard_.queries;
    if (names(name, ".k_proj.") || names(name, ".v_proj.")) return shard_.kv;
    if (names(name, ".gate_proj.") || names(name, ".up_proj.")) return inner_of(name);
    return std::nullopt;
  }

  std::optional<Slice> inputs_of(const std::string& name) const {
    if (names(name, ".o_proj.")) return shard_.queries;
    if (names(name, ".down_proj.")) return inner_of(name);
    return std::nullopt;
  }

  bool splits_fp8_blocks(const std::string& name, Slice inputs) const {
    const int end = inputs.first + inputs.count;
    return whole_.format_of(name, inputs.whole) == Precision::kFp8 &&
           (inputs.first % kFp8Inputs != 0 || (end != inputs.whole && end % kFp8Inputs != 0));
  }

  Tensors& whole_;
  Shard shard_;
  Notify notify_;
};

}  // namespace

std::unique_ptr<Tensors> Shard::cut(Tensors& whole, const Notify& notify) const {
  return std::make_unique<ShardTensors>(whole, *this, each_once(notify));
}

}  // namespace forerun
