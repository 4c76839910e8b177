#include "backend/reference/plain_layers.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <span>
#include <utility>

#include "backend/quantize.h"
#include "base/fp8.h"

namespace forerun::reference {
namespace {

// A key or a value in the cache.
struct Entry {
  KvLayer cache;
  Bf16* tile;
  int token;

  void write(const std::vector<float>& values) const {
    float largest = 0;
    for (const float value : values) largest = std::max(largest, std::abs(value));
    const KvScale rounding(largest);
    if (cache.heads.is_int8) cache.scales(tile)[token] = rounding.scale;
    for (int at = token * cache.heads.stride; const float value : values) {
      if (cache.heads.is_int8) {
        KvLayer::codes(tile)[at++] = rounding.code(value);
      } else {
        tile[at++] = to_bf16(value);
      }
    }
  }

  double operator[](int element) const {
    const int at = token * cache.heads.stride + element;
    return cache.heads.is_int8 ? double{cache.scales(tile)[token]} * KvLayer::codes(tile)[at]
                               : to_float(tile[at]);
  }

  void copy_to(const Entry& other) const {
    const int stride = cache.heads.stride;
    if (cache.heads.is_int8) {
      std::copy_n(KvLayer::codes(tile) + token * stride, stride,
                  KvLayer::codes(other.tile) + other.token * stride);
      cache.scales(other.tile)[other.token] = cache.scales(tile)[token];
    } else {
      std::copy_n(tile + token * stride, stride, other.tile + other.token * stride);
    }
  }
};

Entry key_at(KvLayer cache, int cell, int head) {
  return {cache, cache.keys(cell / kBlockTokens, head), cell % kBlockTokens};
}

Entry value_at(KvLayer cache, int cell, int head) {
  return {cache, cache.values(cell / kBlockTokens, head), cell % kBlockTokens};
}

double dot(const float* a, const Bf16* b, int size) {
  double sum = 0;
  for (int i = 0; i < size; ++i) sum += double{a[i]} * to_float(b[i]);
  return sum;
}

std::vector<float> normed(const float* x, int size, Norm norm) {
  std::vector<float> result(x, x + size);
  if (norm.scale == nullptr) return result;
  double squares = 0;
  for (const double value : result) squares += value * value;
  for (int i = 0; i < size; ++i)
    result[i] = static_cast<float>(x[i] / std::sqrt(squares / size + norm.epsilon) * norm.scale[i] +
                                   (norm.shift != nullptr ? norm.shift[i] : 0));
  return result;
}

std::vector<float> rotated(const std::vector<float>& x, const float* rotation) {
  const std::size_t half = x.size() / 2;
  std::vector<float> result(x.size());
  for (std::size_t i = 0; i < half; ++i) {
    result[i] = x[i] * rotation[i] - x[half + i] * rotation[half + i];
    result[half + i] = x[half + i] * rotation[i] + x[i] * rotation[half + i];
  }
  return result;
}

// Quantises a row in place to int8 or FP8 values, and returns their scale.
float round_row(std::vector<float>& values, bool to_fp8) {
  float scale = 0;
  for (const float value : values) scale = std::max(scale, std::abs(value) / (to_fp8 ? kLargestFp8 : 127));
  for (float& value : values) {
    value = scale > 0 ? value * (1 / scale) : 0;
    value = to_fp8 ? nearest_fp8(value) : std::nearbyint(value);
  }
  return scale;
}

std::vector<double> weights_of(const WeightSource& source, int output) {
  std::vector<double> row(source.inputs);
  if (keeps_bytes(source.precision)) {
    std::vector<std::uint8_t> bytes(source.inputs);
    std::vector<float> scales(scales_in_row(source.precision, source.inputs));
    source.read_bytes(output, 1, bytes.data(), scales.data());
    for (int i = 0; i < source.inputs; ++i) {
      row[i] = source.precision == Precision::kFp8 ? double{scales[i / kFp8Inputs]} * fp8_to_float(bytes[i])
                                                   : double{scales[0]} * static_cast<std::int8_t>(bytes[i]);
    }
    return row;
  }
  if (source.codes.read) {
    CodeBuffer buffer(source.inputs);
    source.codes.read(output, 1, buffer.rows());
    const int zero = source.precision == Precision::kCodes ? source.codes.format.zero : -1;
    for (int i = 0; i < source.inputs; ++i) {
      const auto [step, low] = buffer.rows().grid_at(i);
      row[i] = double{to_float(step)} * (buffer.rows().codes[i] - std::max(zero, 0)) +
               (zero < 0 ? to_float(low) : 0);
    }
    return row;
  }
  std::vector<Bf16> stored(source.inputs);
  source.read(output, 1, stored.data());
  std::ranges::transform(stored, row.begin(), to_float);
  for (int first = 0; first < source.inputs && source.precision != Precision::kBf16; first += kGroupInputs) {
    const WeightGroup group = quantize(stored.data(), source.inputs, first / kGroupInputs, source.precision);
    for (int i = 0; i < std::min(kGroupInputs, source.inputs - first); ++i) row[first + i] = group.value(i);
  }
  return row;
}

double gated(Gate form, double gate, double value) {
  gate = std::min<double>(gate, form.limit);
  return gate / (1 + std::exp(-gate * (form.linear + form.cubic * gate * gate))) *
         (std::clamp<double>(value, -form.limit, form.limit) + form.offset);
}

// Applies the adapter of `output`, if it has one, to W x. `shrunk(term, k)` is element k of A x.
double adapted(const PlainWeight& weight, std::size_t output, double product, auto shrunk) {
  for (const LoraTerm& term : weight.lora) {
    const std::size_t own = output - term.first_output;
    if (std::cmp_greater_equal(own, term.outputs)) continue;
    for (int k = 0; k < term.rank; ++k) product += to_float(term.b[own * term.rank + k]) * shrunk(term, k);
    if (!term.gains.empty()) product *= term.gains[own];
  }
  return product;
}

// The cells of the keys that a row sees, oldest first.
std::vector<int> visible_cells(KvLayer cache, const Batch& batch, int row) {
  const int position = batch.rows[row].position;
  const DeviceSpan<int> blocks = batch.blocks[batch.runs[batch.rows[row].run].slot];
  std::vector<int> cells;
  for (int key = cache.first_key(batch.rows[row].window_end()); key <= position; ++key) {
    const int near = key - (position - kNearKeys + 1);
    cells.push_back(near >= 0 ? batch.near_cells[row][near] : cell_of(blocks, key));
  }
  return cells;
}

}  // namespace

PlainWeight::PlainWeight(const WeightSource& source) : Weight(source), bias(source.bias), lora(source.lora) {
  for (int output = 0; output < groups * source.outputs; ++output)
    values.push_back(weights_of(source, output));
  bias.resize(values.size());
}

void run(const EmbedOp& op) {
  const auto& table = static_cast<const PlainWeight&>(op.table);
  for (int row = 0; row < op.rows.size; ++row) {
    const Token token = op.rows[row].token;
    for (int col = 0; col < table.inputs; ++col) {
      const auto shrunk = [col](const LoraTerm& term, int k) {
        return double{to_float(term.a[k * term.inputs + col])};
      };
      op.out.row<float>(row)[col] =
          static_cast<float>(adapted(table, token, table.values[token][col], shrunk));
    }
  }
}

void run(const RmsNormOp& op) {
  const auto& [in, norm, out, rows] = op;
  for (int i = 0; i < rows.steps(out); ++i) {
    if (rows.target(i) >= 0)
      std::ranges::copy(normed(in.row<float>(rows.source(i)), in.cols, norm), out.row<float>(rows.target(i)));
  }
}

void run(const CopyRowsOp& op) { run(RmsNormOp{op.in, {}, op.out, op.rows}); }

void run(const MatmulOp& op) {
  const auto& weight = static_cast<const PlainWeight&>(op.weight);
  for (int row = 0, group = 0; row < op.groups.start(weight.groups, weight.groups, op.in.rows); ++row) {
    while (row >= op.groups.start(group + 1, weight.groups, op.in.rows)) ++group;
    std::vector<float> inputs(op.in.row<float>(row), op.in.row<float>(row) + weight.inputs);
    const double scale =
        keeps_bytes(weight.precision) ? round_row(inputs, weight.precision == Precision::kFp8) : 1;
    const auto product = [&](std::size_t output) {
      output += group * weight.bias.size() / weight.groups;
      const double base =
          std::inner_product(inputs.begin(), inputs.end(), weight.values[output].begin(), 0.0);
      const auto shrunk = [&](const LoraTerm& term, int k) {
        return dot(op.in.row<float>(row), &term.a[k * term.inputs], term.inputs);
      };
      return adapted(weight, output, base * scale, shrunk) + weight.bias[output];
    };
    for (int col = 0; col < weight.cols; ++col) {
      double value = product(col);
      if (weight.gated) value = gated(weight.gate, value, product(weight.cols + col));
      float& target = op.out.row<float>(row)[col];
      target = static_cast<float>(op.write == Write::kAdd ? target + value : value);
    }
  }
}

void run(const RopeAndStoreKvOp& op) {
  const auto& [projected, rotary, cache, batch, queries] = op;
  const Heads heads = cache.heads;
  for (int row = 0; row < batch.rows.size; ++row) {
    if (batch.rows[row].run < 0) continue;
    const float* rotation = rotary.rotations.row<float>(row);
    const auto head_at = [&](int head) { return projected.row<float>(row) + head * heads.head_dim; };
    for (int head = 0; head < heads.queries; ++head) {
      std::ranges::copy(rotated(normed(head_at(head), heads.head_dim, rotary.query_norm), rotation),
                        queries.row<float>(row) + head * heads.stride);
    }
    for (int head = 0; head < heads.kv; ++head) {
      const auto key =
          rotated(normed(head_at(heads.queries + head), heads.head_dim, rotary.key_norm), rotation);
      key_at(cache, batch.rows[row].cell, head).write(key);
      const float* value = head_at(heads.queries + heads.kv + head);
      value_at(cache, batch.rows[row].cell, head).write(normed(value, heads.head_dim, rotary.value_norm));
    }
  }
}

void run(const AttentionOp& op) {
  const auto& [queries, cache, batch, space, out, log_sums] = op;
  const Heads heads = cache.heads;
  for (int row = 0; row < batch.rows.size; ++row) {
    if (batch.rows[row].run < 0) continue;
    const std::vector<int> cells = visible_cells(cache, batch, row);
    for (int head = 0; head < heads.queries; ++head) {
      const int kv_head = head / heads.group();
      std::vector<double> scores(cells.size());
      std::ranges::transform(cells, scores.begin(), [&](int cell) {
        const float* query = queries.row<float>(row) + head * heads.stride;
        const Entry key = key_at(cache, cell, kv_head);
        double sum = 0;
        for (int i = 0; i < heads.head_dim; ++i) sum += query[i] * key[i];
        return sum / std::sqrt(heads.head_dim);
      });
      const double top = std::ranges::max(scores);
      double total = cache.sinks != nullptr ? std::exp(cache.sinks[head] - top) : 0;
      std::vector<double> mixed(heads.head_dim);
      for (std::size_t key = 0; key < cells.size(); ++key) {
        const double weight = std::exp(scores[key] - top);
        const Entry value = value_at(cache, cells[key], kv_head);
        total += weight;
        for (int i = 0; i < heads.head_dim; ++i) mixed[i] += weight * value[i];
      }
      for (int i = 0; i < heads.head_dim; ++i)
        out.row<float>(row)[head * heads.head_dim + i] = static_cast<float>(mixed[i] / total);
      if (log_sums != nullptr)
        log_sums[head * batch.rows.size + row] = static_cast<float>(top + std::log(total));
    }
  }
}

void run(const MlaAttentionOp& op) {
  for (int item = 0; item < op.queries.rows; ++item) {
    const int row = item % op.batch.rows.size;
    if (op.batch.rows[row].run < 0) continue;
    const MlaKeys keys(op, row);
    std::vector<double> scores;
    scores.reserve(keys.count);
    for (int i = 0; i < keys.count; ++i)
      scores.push_back(op.scale *
                       dot(op.queries.row<float>(item), op.cells[keys.cell(i)].data, op.queries.cols));
    const double top = std::ranges::max(scores);
    double total = op.sinks != nullptr ? std::exp(op.sinks[item / op.batch.rows.size] - top) : 0;
    std::vector<double> mixed(op.out.cols);
    for (int i = 0; i < keys.count; ++i) {
      const double weight = std::exp(scores[i] - top);
      const Bf16* value = op.cells[keys.cell(i)].data;
      total += weight;
      for (int col = 0; col < op.out.cols; ++col) mixed[col] += weight * to_float(value[col]);
    }
    for (int col = 0; col < op.out.cols; ++col)
      op.out.row<float>(item)[col] = static_cast<float>(mixed[col] / total);
    if (op.log_sums != nullptr) op.log_sums[item] = static_cast<float>(top + std::log(total));
  }
}

float convolve(const Convolution& conv) {
  double squares = 0;
  for (int i = 0; i < conv.count; ++i) {
    double sum = conv.biases != nullptr ? conv.biases[conv.first + i] : 0;
    for (int back = 0; back < kMaxTaps && conv.tokens[back] != nullptr; ++back)
      sum += double{conv.filters[back * conv.channels + conv.first + i]} * conv.tokens[back][conv.first + i];
    conv.out[i] = static_cast<float>(sum / (1 + std::exp(-sum)));
    squares += double{conv.out[i]} * conv.out[i];
  }
  return static_cast<float>(squares);
}

// Takes the tokens one at a time. The state is stored by columns.
void delta_chunk(const DeltaChunk& chunk) {
  const int rows = chunk.key_stride;
  for (int col = 0; col < chunk.value_stride; ++col) {
    std::vector<double> state(chunk.state + col * rows, chunk.state + (col + 1) * rows);
    const auto times = [&](const float* vector) {
      return std::inner_product(state.begin(), state.end(), vector, 0.0);
    };
    for (const DeltaToken& token : std::span(chunk.tokens, chunk.count)) {
      const double decay = std::exp(double{token.factors[0]});
      const double update =
          token.factors[1] * (token.value[col] - (chunk.erases ? decay * times(token.key) : 0));
      for (int row = 0; row < rows; ++row) state[row] = decay * state[row] + token.key[row] * update;
      if (token.out != nullptr) token.out[col] = static_cast<float>(times(token.query));
    }
    for (int row = 0; row < rows && chunk.folded != nullptr; ++row)
      chunk.folded[col * rows + row] = static_cast<float>(state[row]);
  }
}

void copy_cell(KvCache cache, int from, int to) {
  for (int index = 0; index < cache.layers; ++index) {
    const KvLayer layer = cache.layer(index);
    for (int head = 0; head < cache.heads.kv; ++head) {
      key_at(layer, from, head).copy_to(key_at(layer, to, head));
      value_at(layer, from, head).copy_to(value_at(layer, to, head));
    }
  }
}

}  // namespace forerun::reference
