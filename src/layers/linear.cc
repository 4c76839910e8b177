#include "layers/linear.h"

#include <utility>

namespace forerun {

namespace {

// One of a Linear's parts, or several that are joined.
struct Outputs {
  std::vector<MatrixSource> matrices;
  std::vector<float> bias;

  void append(const Outputs& more) {
    matrices.insert(matrices.end(), more.matrices.begin(), more.matrices.end());
    bias.insert(bias.end(), more.bias.begin(), more.bias.end());
  }
};

Outputs read_part(WeightLoader& loader, const std::string& prefix, const LinearPart& part, Slice inputs,
                  bool has_bias) {
  const RowOrder row_of = [first = part.outputs.first, stored_row = part.stored_row](int output) {
    return stored_row ? stored_row(first + output) : first + output;
  };
  MatrixSource matrix = loader.matrix(prefix + part.module + ".weight", part.stored_rows, inputs);
  Outputs outputs{{part.stored_row ? select_rows(std::move(matrix), part.outputs.count, row_of)
                                   : slice_rows(std::move(matrix), part.outputs)}};
  if (!has_bias) return outputs;
  // In a row-parallel layer, only the first rank adds the bias.
  const std::vector<float> stored = loader.floats(prefix + part.module + ".bias", part.stored_rows);
  for (int i = 0; i < part.outputs.count; ++i)
    outputs.bias.push_back(inputs.first == 0 ? stored[row_of(i)] : 0);
  return outputs;
}

WeightSource fuse(WeightLoader& loader, Outputs outputs, const LinearOptions& options) {
  MatrixSource fused = pad_cols(concat_rows(std::move(outputs.matrices)), options.input_parts);
  WeightSource source =
      options.stays_bf16 ? WeightLoader::as_bf16(std::move(fused)) : loader.as_linear(std::move(fused));
  source.bias = std::move(outputs.bias);
  source.outputs /= options.groups;
  source.groups = options.groups;
  source.gated = options.gate.has_value();
  source.gate = options.gate.value_or(Gate{});
  return source;
}

bool have_other_codes(const MatrixSource& a, const MatrixSource& b) {
  return a.codes && b.codes && a.codes->format != b.codes->format;
}

}  // namespace

WeightSource read_linear(WeightLoader& loader, const std::string& prefix,
                         const std::vector<LinearPart>& parts, Slice inputs, const LinearOptions& options) {
  Outputs all;
  for (const LinearPart& part : parts) all.append(read_part(loader, prefix, part, inputs, options.bias));
  return fuse(loader, std::move(all), options);
}

Linear::Linear(const Builder& b, std::vector<LinearPart> parts, Slice inputs, LinearOptions options)
    : weights_(parts.size()), all_reduces_(!inputs.is_whole()) {
  for (std::size_t i = 0; i < parts.size(); ++i)
    b.count_dense(weights_[i], std::int64_t{parts[i].outputs.count} * inputs.count);
  b.on_load([this, prefix = b.name(""), parts = std::move(parts), inputs,
             options = std::move(options)](WeightLoader& loader) {
    // Fusing two formats widens both. On a CPU a second matmul is cheaper than the extra bytes, and on a GPU
    // it is not.
    const bool may_split =
        !loader.backend().traits().runs_ahead() && !options.gate && options.groups == 1 && !all_reduces_;
    auto weight = weights_.begin();
    Outputs run;
    for (int start = 0; const LinearPart& part : parts) {
      const Outputs next = read_part(loader, prefix, part, inputs, options.bias);
      if (may_split && start > 0 && start % kStrideUnit == 0 &&
          have_other_codes(run.matrices.back(), next.matrices[0]))
        loader.pack_later(*weight++, fuse(loader, std::exchange(run, {}), options));
      run.append(next);
      start += part.outputs.count;
    }
    loader.pack_later(*weight, fuse(loader, std::move(run), options));
  });
}

int Linear::cols() const {
  int cols = 0;
  for (const WeightPtr& weight : weights_) cols += weight ? weight->cols : 0;
  return cols;
}

void Linear::operator()(const Forward& f, Matrix in, Output out) const {
  if (all_reduces_) {
    f.enqueue(MatmulOp{in, weight(), f.workspace.all_reduce.part.first(out.to.rows)});
    return f.ranks()->tensor().all_reduce(f.workspace.all_reduce, out.to, out.write);
  }
  for (int start = 0; const WeightPtr& weight : weights_) {
    if (!weight) break;
    f.enqueue(MatmulOp{in, *weight, out.to.columns(start, weight->cols), out.write});
    start += weight->cols;
  }
}

Matrix Linear::operator()(const Forward& f, Matrix in, Matrix buffer) const {
  (*this)(f, in, store_in(buffer.first(in.rows)));
  return buffer.first(in.rows);
}

Embedding::Embedding(const Builder& b, const std::string& module, int stored, int vocabulary, int width) {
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
