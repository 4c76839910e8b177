#include "layers/weight_loader.h"

#include <algorithm>
#include <numeric>
#include <set>

#include "base/fail.h"
#include "checkpoint/row_runs.h"

namespace forerun {
namespace {

// The readers of matrices that lie one below the other.
template <class Reader>
class Stacked {
 public:
  void add(const WeightLoader::Part& part, Reader read) {
    parts_.push_back({part.outputs, part.stored_row, std::move(read)});
  }

  // Calls visit(reader, its first row, its count, the rows before them) for each run of consecutive stored
  // rows.
  template <class Visit>
  void for_each(int first, int count, Visit visit) const {
    for (const Entry& part : parts_) {
      for_each_run(std::max(first, 0), std::min(first + count, part.rows), part.stored_row,
                   [&](int row, int start, int run) { visit(part.read, start, run, row - first); });
      first -= part.rows;
    }
  }

 private:
  struct Entry {
    int rows;
    std::function<int(int)> stored_row;
    Reader read;
  };
  std::vector<Entry> parts_;
};

int padded_width(const std::vector<int>& widths) {
  return std::transform_reduce(widths.begin(), widths.end() - 1, widths.back(), std::plus(),
                               [](int width) { return round_up(width, kStrideUnit); });
}

WeightSource pad_inputs(WeightSource source, const std::vector<int>& widths) {
  const int stored = source.inputs;
  const int padded = padded_width(widths);
  if (padded == stored) return source;
  source.inputs = padded;
  source.read = [=, read = source.read](int first, int count, Bf16* rows) {
    std::vector<Bf16> values(std::size_t{1} * count * stored);
    read(first, count, values.data());
    std::fill_n(rows, std::size_t{1} * count * padded, Bf16{});
    const Bf16* from = values.data();
    for (int row = 0; row < count; ++row) {
      for (int start = 0; const int width : widths) {
        std::copy_n(from, width, rows + std::int64_t{row} * padded + start);
        from += width;
        start += round_up(width, kStrideUnit);
      }
    }
  };
  return source;
}

}  // namespace

WeightSource some_outputs(WeightSource source, int first, int count) {
  const auto shifted = [first](const auto& read) {
    return [first, read](int from, int own, auto rows) { read(first + from, own, rows); };
  };
  source.outputs = count;
  source.read = shifted(source.read);
  if (source.codes.read) source.codes.read = shifted(source.codes.read);
  for (LoraTerm& term : source.lora)  // a table has at most one
    term = term.with_outputs(std::min(count, term.outputs - first),
                             [first](int output) { return first + output; });
  return source;
}

std::size_t bytes_of(std::initializer_list<const std::unique_ptr<Weight>*> weights) {
  std::size_t bytes = 0;
  for (const std::unique_ptr<Weight>* weight : weights) bytes += *weight ? (*weight)->bytes : 0;
  return bytes;
}

WeightLoader::WeightLoader(Layers& layers, Tensors& tensors, Arena& vectors, Precision precision,
                           const Notify& notify)
    : layers_(layers),
      view_(layers.config.view ? layers.config.view(tensors) : std::make_unique<TensorsView>(tensors)),
      cut_(layers.shard ? layers.shard->cut(*view_, notify) : nullptr),
      finite_(require_finite(cut_ ? *cut_ : *view_)),
      tensors_(*finite_),
      vectors_(vectors),
      precision_(precision) {}

const float* WeightLoader::vector(const std::string& name, int size) {
  return keep(tensors_.vector(name, size));
}

Norm WeightLoader::norm(const std::string& module, int size) {
  std::vector<float> scale = tensors_.vector(module + ".weight", size);
  for (float& value : scale) value += layers_.config.norm_offset;
  return {keep(scale), layers_.config.norm_epsilon};
}

Norm WeightLoader::shifted_norm(const std::string& module, int size) {
  Norm result = norm(module, size);
  if (has(module + ".bias")) result.shift = vector(module + ".bias", size);
  return result;
}

WeightSource WeightLoader::without_matrix(const std::vector<Part>& parts, int inputs, bool biased) {
  WeightSource source{.inputs = inputs};
  for (const Part& part : parts) {
    if (std::optional<LoraTerm> term = tensors_.lora(part.module + ".weight", part.stored, inputs)) {
      source.lora.push_back(part.stored_row ? term->with_outputs(part.outputs, part.stored_row)
                                            : *std::move(term));
      source.lora.back().first_output = source.outputs;
    }
    source.outputs += part.outputs;
    if (!biased) continue;
    const std::vector<float> bias = tensors_.vector(part.module + ".bias", part.stored);
    for (int i = 0; i < part.outputs; ++i)
      source.bias.push_back(bias[part.stored_row ? part.stored_row(i) : i]);
  }
  return source;
}

WeightSource WeightLoader::unrounded(const std::vector<Part>& parts, int inputs, bool biased) {
  Stacked<RowReader> values;
  for (const Part& part : parts)
    values.add(part, tensors_.matrix(part.module + ".weight", part.stored, inputs));
  WeightSource source = without_matrix(parts, inputs, biased);
  source.read = [values = std::move(values), inputs](int first, int count, Bf16* rows) {
    values.for_each(first, count, [&](const RowReader& read, int from, int own, std::int64_t done) {
      read(from, own, rows + done * inputs);
    });
  };
  return source;
}

WeightSource WeightLoader::stack(const std::string& name, int groups, int outputs, int inputs, bool biased) {
  WeightSource source{.outputs = outputs,
                      .inputs = inputs,
                      .read = tensors_.stack(name, groups, outputs, inputs),
                      .precision = precision_,
                      .groups = groups};
  if (biased) source.bias = array(name + "_bias", {groups, outputs});
  keep_codes(source, tensors_.coded_stack(name, groups, outputs, inputs));
  return source;
}

std::optional<CodedMatrix> WeightLoader::codes_of(const std::vector<Part>& parts, int width) {
  CodeFormat format;
  std::size_t coded = 0;
  Stacked<CodeReader> readers;
  for (const Part& part : parts) {
    const std::optional<CodedMatrix> codes =
        tensors_.coded_matrix(part.module + ".weight", part.stored, width);
    if (!codes) continue;
    format = coded++ == 0 ? codes->format : format.with(codes->format);
    readers.add(part, codes->read);
  }
  if (coded < parts.size()) {
    has_widened_codes_ |= coded > 0 && precision_ == Precision::kBf16;
    return std::nullopt;
  }
  return CodedMatrix{format, [readers = std::move(readers), width](int first, int count, CodeRows rows) {
                       readers.for_each(first, count,
                                        [&](const CodeReader& read, int from, int own, std::int64_t done) {
                                          read(from, own, rows.from(done * width));
                                        });
                     }};
}

// source.precision is the one that is asked for.
void WeightLoader::keep_codes(WeightSource& source, std::optional<CodedMatrix> codes) {
  if (!codes || source.precision == Precision::kFp8 || codes->format.bits > bits_in(source.precision)) return;
  CodeFormat& format = codes->format;
  has_kept_format_ = true;
  if (format.bits == 4 && format.span == kGroupInputs && format.table == nullptr &&
      source.inputs % kGroupInputs == 0) {
    source.precision = Precision::kInt4;
  } else {
    source.precision = Precision::kCodes;
    format.span = std::min(format.span, 32);
  }
  source.codes = std::move(*codes);
}

std::optional<Precision> WeightLoader::bytes_to_keep(const std::vector<Part>& parts, int width,
                                                     bool is_padded) {
  std::set<Precision> formats;
  for (const Part& part : parts) formats.insert(tensors_.format_of(part.module + ".weight", width));
  const Precision stored = *formats.rbegin();
  if (stored == Precision::kBf16 || (precision_ != Precision::kBf16 && precision_ != stored))
    return std::nullopt;
  const bool keeps = formats.size() == 1 && !is_padded && !layers_.config.widens_bytes &&
                     (stored != Precision::kFp8 || layers_.backend->traits().has_fp8);
  has_widened_bytes_ |= !keeps && precision_ == Precision::kBf16;
  has_kept_format_ |= keeps;
  return keeps ? std::optional(stored) : std::nullopt;
}

WeightSource WeightLoader::linear(const std::vector<Part>& parts, const std::vector<int>& inputs,
                                  bool biased) {
  const int width = std::reduce(inputs.begin(), inputs.end());
  const bool is_padded = padded_width(inputs) != width;
  const std::optional<Precision> kept = bytes_to_keep(parts, width, is_padded);
  WeightSource source = kept ? without_matrix(parts, width, biased) : unrounded(parts, width, biased);
  source.precision = kept.value_or(precision_);
  if (!kept && !is_padded) keep_codes(source, codes_of(parts, width));
  if (!kept) return pad_inputs(std::move(source), inputs);
  Stacked<ByteReader> bytes;
  for (const Part& part : parts)
    bytes.add(part, tensors_.byte_rows(part.module + ".weight", part.stored, width));
  source.read_bytes = [bytes = std::move(bytes), width, per_row = scales_in_row(source.precision, width)](
                          int first, int count, std::uint8_t* rows, float* scales) {
    bytes.for_each(first, count, [&](const ByteReader& read, int from, int own, std::int64_t done) {
      read(from, own, rows + done * width, scales + done * per_row);
    });
  };
  return source;
}

WeightSource WeightLoader::fusion(const std::string& module, int outputs, int taps, int width) {
  return pad_inputs(unrounded({{module, outputs}}, taps * width), std::vector(taps, width));
}

WeightSource WeightLoader::table(const std::string& module, int stored, int wanted, int width,
                                 std::optional<Precision> precision) {
  WeightSource source = unrounded({{module, stored}}, width);
  source.precision = precision.value_or(precision_ == Precision::kFp8 ? Precision::kInt8 : precision_);
  source.outputs = wanted;
  if (wanted <= stored) {
    keep_codes(source, codes_of({{module, stored}}, width));
    return some_outputs(std::move(source), 0, wanted);
  }
  source.read = [=, read = source.read](int first, int count, Bf16* rows) {
    std::fill_n(rows, std::size_t{1} * count * width, Bf16{});
    if (first < stored) read(first, std::min(count, stored - first), rows);
  };
  return source;
}

std::size_t WeightLoader::pack_all() {
  tensors_.account_for_the_rest();
  // Ranks with unequal shares must reach the same verdict.
  const std::size_t bytes = layers_.ranks != nullptr ? layers_.ranks->most(bytes_) : bytes_;
  if (const std::size_t free = layers_.free_memory(); bytes > free) {
    fail(
        "not enough memory: the weights take {}, and {} is free on the device \"{}\"; free some or use a "
        "smaller model",
        format_bytes(static_cast<double>(bytes)), format_bytes(static_cast<double>(free)),
        layers_.backend->traits().name);
  }
  for (auto& pack : deferred_) std::exchange(pack, {})();  // its readers may hold much
  return bytes_;
}

}  // namespace forerun
