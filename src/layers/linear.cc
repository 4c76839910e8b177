#include "layers/linear.h"

#include <algorithm>
#include <tuple>
#include <utility>

namespace forerun {

namespace {

LinearRows read_part(WeightLoader& loader, const std::string& prefix, const LinearPart& part, Slice inputs,
                     bool has_bias) {
  const RowOrder row_of = [first = part.outputs.first, stored_row = part.stored_row](int output) {
    return stored_row ? stored_row(first + output) : first + output;
  };
  MatrixSource matrix = loader.matrix(prefix + part.module + ".weight", part.stored_rows, inputs);
  LinearRows outputs{{part.stored_row ? select_rows(std::move(matrix), part.outputs.count, row_of)
                                      : slice_rows(std::move(matrix), part.outputs)}};
  if (!has_bias) return outputs;
  // In a row-parallel layer, only the first rank adds the bias.
  const std::vector<float> stored = loader.floats(prefix + part.module + ".bias", part.stored_rows);
  for (int i = 0; i < part.outputs.count; ++i)
    outputs.bias.push_back(inputs.first == 0 ? stored[row_of(i)] : 0);
  return outputs;
}

// Fusing two formats widens both. On a CPU, a second matmul costs less than the extra bytes. On a GPU it
// costs more, so only low-bit formats stay apart there, to save memory.
bool stay_apart(const MatrixSource& a, const MatrixSource& b, const BackendTraits& traits) {
  if (!a.codes || !b.codes || a.codes->format == b.codes->format) return false;
  return !traits.runs_ahead() || a.codes->format.is_low_bit() || b.codes->format.is_low_bit();
}

bool is_bf16(const MatrixSource& matrix) { return !matrix.codes && matrix.byte_format == Precision::kBf16; }

}  // namespace

bool have_one_format(const MatrixSource& a, const MatrixSource& b) {
  const auto format_of = [](const MatrixSource& matrix) {
    return std::tuple(matrix.byte_format, matrix.bytes != nullptr,
                      matrix.codes ? matrix.codes->format : CodeFormat{});
  };
  return format_of(a) == format_of(b);
}

void LinearRows::append(LinearRows more) {
  std::ranges::move(more.matrices, std::back_inserter(matrices));
  bias.insert(bias.end(), more.bias.begin(), more.bias.end());
}

WeightSource LinearRows::fuse(WeightLoader& loader, const LinearOptions& options) && {
  MatrixSource fused = pad_cols(concat_rows(std::move(matrices)), options.input_parts);
  WeightSource source =
      options.stays_bf16 ? WeightLoader::as_bf16(std::move(fused)) : loader.as_linear(std::move(fused));
  source.bias = std::move(bias);
  source.outputs /= options.groups;
  source.groups = options.groups;
  source.gated = options.gate.has_value();
  source.gate = options.gate.value_or(Gate{});
  return source;
}

LinearRows read_parts(WeightLoader& loader, const std::string& prefix, const std::vector<LinearPart>& parts,
                      Slice inputs, bool has_bias) {
  LinearRows all;
  for (const LinearPart& part : parts) all.append(read_part(loader, prefix, part, inputs, has_bias));
  return all;
}

Linear::Linear(const Builder& b, std::vector<LinearPart> parts, Slice inputs, LinearOptions options)
    : weights_(parts.size()), all_reduces_(!inputs.is_whole()) {
  for (std::size_t i = 0; i < parts.size(); ++i)
    b.count_dense(weights_[i], std::int64_t{parts[i].outputs.count} * inputs.count);
  b.on_load([this, prefix = b.name(""), parts = std::move(parts), inputs, options = std::move(options)](
                WeightLoader& loader) { load(loader, prefix, parts, inputs, options); });
}

void Linear::load(WeightLoader& loader, const std::string& prefix, const std::vector<LinearPart>& parts,
                  Slice inputs, const LinearOptions& options) {
  const bool may_split = !options.gate && options.groups == 1 && !all_reduces_;
  const auto first_bf16 = std::ssize(parts) - options.bf16_parts;
  LinearRows run;
  int first = 0;  // the run's first part
  const auto pack_run = [&] {
    LinearOptions own = options;
    own.stays_bf16 |= first >= first_bf16;
    loader.pack_later(weights_[first], std::exchange(run, {}).fuse(loader, own),
                      own.stays_bf16 || own.groups > 1 ? WeightKind::kFixed : WeightKind::kDense);
  };
  for (int i = 0, start = 0; i < std::ssize(parts); start += parts[i++].outputs.count) {
    LinearRows next = read_part(loader, prefix, parts[i], inputs, options.bias);
    if (i >= first_bf16) next.matrices[0] = widened(std::move(next.matrices[0]));
    const bool is_aligned = start % kStrideUnit == 0;
    const auto is_quantised = [&] {
      return loader.precision() != Precision::kBf16 || !std::ranges::all_of(run.matrices, is_bf16);
    };
    const bool needs_own_weight =
        i > 0 &&
        (i == first_bf16 ? !is_aligned || is_quantised()
                         : options.has_separable_parts &&
                               (!is_aligned || !have_one_format(run.matrices.back(), next.matrices[0])));
    const bool saves_bytes = i > 0 && may_split && is_aligned &&
                             stay_apart(run.matrices.back(), next.matrices[0], loader.backend().traits());
    if (needs_own_weight || saves_bytes) {
      pack_run();
      first = i;
    }
    run.append(std::move(next));
  }
  pack_run();
}

int Linear::cols() const {
  int cols = 0;
  for (const WeightPtr& weight : weights_) {
    if (weight) cols = round_up(cols, kStrideUnit) + weight->cols;
  }
  return cols;
}

void Linear::operator()(const Forward& f, const LinearInput& in, Output out) const {
  if (all_reduces_) {
    f.enqueue(MatmulOp{in.computed(f), weight(), f.workspace.all_reduce.part.first(out.to.rows)});
    return f.ranks()->tensor().all_reduce(f.workspace.all_reduce, out.to, out.write);
  }
  for (int start = 0; const WeightPtr& weight : weights_) {
    if (!weight) continue;
    const MatmulOp matmul{in.values, *weight, out.to.columns(start, weight->cols), out.write};
    if (in.norm.has_value() && start == 0) {
      f.enqueue(NormedMatmulOp{*in.norm, matmul});
    } else {
      f.enqueue(matmul);
    }
    start += round_up(weight->cols, kStrideUnit);
  }
}

Matrix Linear::operator()(const Forward& f, const LinearInput& in, Matrix buffer) const {
  (*this)(f, in, store_in(buffer.first(in.rows())));
  return buffer.first(in.rows());
}

Embedding::Embedding(const Builder& b, const std::string& module, int stored, int vocabulary, Slice width) {
  b.count_parameters(std::int64_t{vocabulary} * width.count);
  if (const WeightPtr* shared = b.share_embedding(b.name(module), table_)) {
    table_ = *shared;
    return;
  }
  b.on_load([=, this, name = b.name(module)](WeightLoader& loader) {
    loader.pack_later(table_, loader.as_table(loader.table(name, stored, vocabulary, width)));
  });
}

void Embedding::operator()(const Forward& f, Matrix buffer) const {
  f.enqueue(EmbedOp{*table_, f.batch.rows, buffer.first(f.batch.rows.size)});
}

}  // namespace forerun
