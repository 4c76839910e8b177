// A checkpoint as one rank sees it. A product that widens the stream is cut by its outputs, and the one that
// follows it by its inputs.
#include <fmt/core.h>

#include <algorithm>
#include <numeric>
#include <utility>

#include "checkpoint/row_runs.h"
#include "models/shard.h"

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

// The same for codes, if the cut falls between their spans.
std::optional<CodedMatrix> cut_codes(std::optional<CodedMatrix> codes, Slice cols,
                                     std::function<int(int)> stored_row) {
  if (!codes || cols.first % kLeastSpan != 0 || cols.count % kLeastSpan != 0) return std::nullopt;
  codes->format.span = std::gcd(codes->format.span, cols.first);
  codes->read = [=, read = codes->read, stored_row = std::move(stored_row)](int first, int count,
                                                                            CodeRows out) {
    for_each_run(first, first + count, stored_row, [&](int, int start, int run) {
      CodeBuffer whole(std::size_t{1} * run * cols.whole);
      read(start, run, whole.rows());
      for (int i = 0; i < run; ++i, out = out.from(cols.count)) {
        const CodeRows own = whole.rows().from(std::int64_t{i} * cols.whole + cols.first);
        std::copy_n(own.codes, cols.count, out.codes);
        std::copy_n(own.steps, cols.count / kLeastSpan, out.steps);
        std::copy_n(own.lows, cols.count / kLeastSpan, out.lows);
      }
    });
  };
  return codes;
}

// A rank's part of a tensor with all experts' gates and the values that those gate, or their second products.
struct StackCut {
  Slice experts;
  int halves;
  Slice outputs;  // of each half
  Slice inputs;

  int stored_rows() const { return halves * outputs.whole; }
  int stored_row(int row) const {
    return (experts.first * halves + row / outputs.count) * outputs.whole + outputs.first +
           row % outputs.count;
  }
};

class ShardTensors final : public TensorsView {
 public:
  ShardTensors(Tensors& whole, const Shard& shard, Notify notify)
      : TensorsView(whole), shard_(shard), notify_(std::move(notify)) {}

  RowReader matrix(const std::string& name, int rows, int cols) override {
    const Slice outputs = widen(outputs_of(name), rows);
    const Slice inputs = widen(inputs_of(name), cols);
    if (splits_fp8_blocks(name, inputs))
      notify_("FP8 weights that the layout cuts within their blocks are widened to bf16");
    return [=, read = stored_.matrix(name, outputs.whole, inputs.whole)](int first, int count, Bf16* out) {
      read_columns(inputs, count, out, [&](Bf16* to) { read(outputs.first + first, count, to); });
    };
  }

  Precision format_of(const std::string& name, int cols) const override {
    const Slice inputs = widen(inputs_of(name), cols);
    return splits_fp8_blocks(name, inputs) ? Precision::kBf16 : stored_.format_of(name, inputs.whole);
  }

  ByteReader byte_rows(const std::string& name, int rows, int cols) override {
    const Slice outputs = widen(outputs_of(name), rows);
    const Slice inputs = widen(inputs_of(name), cols);
    const Precision format = format_of(name, cols);
    const Slice scales{format == Precision::kFp8 ? inputs.first / kFp8Inputs : 0, scales_in_row(format, cols),
                       scales_in_row(format, inputs.whole)};
    return [=, read = stored_.byte_rows(name, outputs.whole, inputs.whole)](
               int first, int count, std::uint8_t* out, float* out_scales) {
      read_columns(scales, count, out_scales, [&](float* all_scales) {
        read_columns(inputs, count, out,
                     [&](std::uint8_t* to) { read(outputs.first + first, count, to, all_scales); });
      });
    };
  }

  RowReader stack(const std::string& name, int, int rows, int cols) override {
    const StackCut cut = cut_of_stack(name, rows, cols);
    return [cut, read = stored_.stack(name, cut.experts.whole, cut.stored_rows(), cut.inputs.whole)](
               int first, int count, Bf16* out) {
      const auto stored_row = [&](int row) { return cut.stored_row(row); };
      for_each_run(first, first + count, stored_row, [&](int row, int start, int run) {
        read_columns(cut.inputs, run, out + std::int64_t{row - first} * cut.inputs.count,
                     [&](Bf16* to) { read(start, run, to); });
      });
    };
  }

  std::optional<CodedMatrix> coded_matrix(const std::string& name, int rows, int cols) override {
    const Slice outputs = widen(outputs_of(name), rows);
    const Slice inputs = widen(inputs_of(name), cols);
    return cut_or_tell(stored_.coded_matrix(name, outputs.whole, inputs.whole), inputs,
                       [outputs](int row) { return outputs.first + row; });
  }

  std::optional<CodedMatrix> coded_stack(const std::string& name, int, int rows, int cols) override {
    const StackCut cut = cut_of_stack(name, rows, cols);
    return cut_or_tell(stored_.coded_stack(name, cut.experts.whole, cut.stored_rows(), cut.inputs.whole),
                       cut.inputs, [cut](int row) { return cut.stored_row(row); });
  }

  std::optional<LoraTerm> lora(const std::string& name, int rows, int cols) override {
    const Slice outputs = widen(outputs_of(name), rows);
    const Slice inputs = widen(inputs_of(name), cols);
    const std::optional<LoraTerm> whole = stored_.lora(name, outputs.whole, inputs.whole);
    if (!whole) return std::nullopt;
    return whole->with_outputs(rows, [&](int row) { return outputs.first + row; })
        .with_inputs(inputs.first, cols);
  }

  std::vector<float> vector(const std::string& name, int size) override {
    const Slice outputs = widen(outputs_of(name), size);
    const std::vector<float> values = stored_.vector(name, outputs.whole);
    if (inputs_of(name) && !shard_.adds_biases) return std::vector<float>(size);
    return {values.begin() + outputs.first, values.begin() + outputs.first + size};
  }

  std::vector<float> array(const std::string& name, const std::vector<std::int64_t>& shape) override {
    if (!name.ends_with("_proj_bias")) return stored_.array(name, shape);
    const StackCut cut = cut_of_stack(name, static_cast<int>(shape[1]), 0);
    const std::vector<float> all = stored_.array(name, {cut.experts.whole, cut.stored_rows()});
    std::vector<float> biases(shape[0] * shape[1]);
    for (int row = 0; row < std::ssize(biases) && cut.inputs.first == 0; ++row)
      biases[row] = all[cut.stored_row(row)];
    return biases;
  }

 private:
  StackCut cut_of_stack(const std::string& name, int rows, int cols) const {
    if (names(name, "gate_up_proj") || names(name, "input_linear."))
      return {shard_.experts, 2, shard_.expert_inner, {0, cols, cols}};
    return {shard_.experts, 1, {0, rows, rows}, shard_.expert_inner};
  }

  std::optional<CodedMatrix> cut_or_tell(const std::optional<CodedMatrix>& whole, Slice cols,
                                         std::function<int(int)> stored_row) const {
    std::optional<CodedMatrix> own = cut_codes(whole, cols, std::move(stored_row));
    if (whole && !own)
      notify_("rounded weights that the layout cuts within their groups are widened to bf16");
    return own;
  }

  Slice kv_of(const std::string& name) const {
    for (const auto& [layer, own] : shard_.layer_kv) {
      if (name.starts_with(fmt::format("model.layers.{}.", layer))) return own;
    }
    return shard_.kv;
  }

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
    return names(name, "shared_expert") ? shard_.shared_inner
           : names(name, "experts.")    ? shard_.expert_inner
                                        : shard_.inner;
  }

  std::optional<Slice> outputs_of(const std::string& name) const {
    if (names(name, ".q_proj.") || names(name, ".q_b_proj.") || names(name, ".kv_b_proj.") ||
        name.ends_with(".sinks"))
      return shard_.queries;
    if (names(name, ".k_proj.") || names(name, ".v_proj.")) return kv_of(name);
    for (const char* part : {".in_proj_z.", ".in_proj_b.", ".in_proj_a.", ".A_log", ".dt_bias"}) {
      if (names(name, part)) return shard_.recurrent_keys;
    }
    if (names(name, ".gate_proj.") || names(name, ".up_proj.")) return inner_of(name);
    return std::nullopt;
  }

  std::optional<Slice> inputs_of(const std::string& name) const {
    if (names(name, ".o_proj.")) return shard_.queries;
    if (names(name, ".out_proj.")) return shard_.recurrent_keys;
    if (names(name, ".down_proj.")) return inner_of(name);
    return std::nullopt;
  }

  bool splits_fp8_blocks(const std::string& name, Slice inputs) const {
    const int end = inputs.first + inputs.count;
    return stored_.format_of(name, inputs.whole) == Precision::kFp8 &&
           (inputs.first % kFp8Inputs != 0 || (end != inputs.whole && end % kFp8Inputs != 0));
  }

  Shard shard_;
  Notify notify_;
};

}  // namespace

std::unique_ptr<Tensors> Shard::cut(Tensors& whole, const Notify& notify) const {
  return std::make_unique<ShardTensors>(whole, *this, each_once(notify));
}

}  // namespace forerun
