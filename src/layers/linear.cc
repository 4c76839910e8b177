#include "layers/linear.h"

namespace forerun {

WeightSource read_linear(WeightLoader& loader, const std::string& prefix,
                         const std::vector<LinearPart>& parts, Slice inputs, const LinearOptions& options) {
  std::vector<MatrixSource> matrices;
  std::vector<float> bias;
  for (const LinearPart& part : parts) {
    const RowOrder row_of = [first = part.outputs.first, stored_row = part.stored_row](int output) {
      return stored_row ? stored_row(first + output) : first + output;
    };
    MatrixSource matrix = loader.matrix(prefix + part.module + ".weight", part.stored_rows, inputs);
    matrices.push_back(part.stored_row ? select_rows(std::move(matrix), part.outputs.count, row_of)
                                       : slice_rows(std::move(matrix), part.outputs));
    if (!options.bias) continue;
    // In a row-parallel layer, only the first rank adds the bias.
    const std::vector<float> stored = loader.floats(prefix + part.module + ".bias", part.stored_rows);
    for (int i = 0; i < part.outputs.count; ++i) bias.push_back(inputs.first == 0 ? stored[row_of(i)] : 0);
  }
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

Linear::Linear(const Builder& b, std::vector<LinearPart> parts, Slice inputs, LinearOptions options)
    : all_reduces_(!inputs.is_whole()) {
  std::int64_t outputs = 0;
  for (const LinearPart& part : parts) outputs += part.outputs.count;
  b.count_dense(weight_, outputs * inputs.count);
  b.on_load([this, prefix = b.name(""), parts = std::move(parts), inputs,
             options = std::move(options)](WeightLoader& loader) {
    loader.pack_later(weight_, read_linear(loader, prefix, parts, inputs, options));
  });
}

void Linear::operator()(const Forward& f, Matrix in, Output out) const {
  if (!all_reduces_) return f.enqueue(MatmulOp{in, *weight_, out.to, out.write});
  f.enqueue(MatmulOp{in, *weight_, f.workspace.all_reduce.part.first(out.to.rows)});
  f.ranks()->tensor().all_reduce(f.workspace.all_reduce, out.to, out.write);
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
