#include "layers/ngram_embedding.h"

#include <algorithm>
#include <climits>

#include "base/fail.h"
#include "layers/lookup_table.h"

namespace forerun {
namespace {

// Published files cut the table into shards.
MatrixSource open_ngram_table(WeightLoader& loader, const std::string& prefix, int rows, int width) {
  std::vector<MatrixSource> shards;
  for (int left = rows; left > 0; left -= shards.back().rows) {
    const std::string name = fmt::format("{}shard_{}.weight", prefix, shards.size());
    const std::vector<std::int64_t> shape = loader.tensors().shape_of(name);
    if (shards.empty() && shape.empty()) return loader.matrix(prefix + "weight", rows, width);
    shards.push_back(loader.matrix(
        name, shape.empty() ? left : static_cast<int>(std::clamp<std::int64_t>(shape[0], 1, left)), width));
  }
  return concat_rows(std::move(shards));
}

}  // namespace

NgramEmbedding::NgramEmbedding(const Builder& b, const NgramConfig& c)
    : config_(c),
      state_(b, {.taps = c.span(), .plain_channels = c.streams.width() + 1}),
      projection_(b, {{"key_proj", c.streams.width()}, {"value_proj", c.streams.norm.size}}, c.width),
      key_norm_(b / "norm_key", c.streams.norm_by_stream()),
      query_norm_(b / "norm_query", c.streams.norm_by_stream()),
      conv_norm_(b / "norm_conv", c.streams.norm_by_stream()),
      buffers_(b.scratch("ngram", [c, all = c.streams.width()](const ScratchAllocator& a) {
        return Buffers{a.activations(c.width), a.f32(all + c.streams.norm.size), a.f32(all), a.f32(all),
                       a.f32(all + 1)};
      })) {
  b.count_parameters(std::int64_t{c.head_rows} * c.width);
  if (const WeightPtr* shared = b.share_embedding(b.name(""), table_)) table_ = *shared;
  b.on_load([this, b, c](WeightLoader& loader) {
    const int channels = c.streams.width();
    filters_ = load_conv_filters(loader, b.name("conv1d.weight"), channels, c.taps, channels,
                                 [](int channel) { return channel; });
    const auto rows =
        static_cast<int>(round_up<std::int64_t>(load_hashes(loader, b / "ple_embedding"), c.table_multiple));
    const MatrixSource source =
        open_ngram_table(loader, b.name("ple_embedding.ngram_embedding."), rows, c.width / c.heads());
    if (!table_) table_ = std::make_shared<LookupTable>(loader.backend(), source);
  });
}

// Returns the rows of all heads.
std::int64_t NgramEmbedding::load_hashes(WeightLoader& loader, const Builder& b) {
  const auto read = [&](const char* tensor, int count, std::int64_t most) {
    const std::vector<std::int64_t> values = loader.tensors().integers(b.name(tensor));
    if (std::ssize(values) != count || std::ranges::min(values) < 1 || std::ranges::max(values) > most)
      fail("{} must have {} numbers from 1 to {}; fetch config.json and the weights again", b.name(tensor),
           count, most);
    return values;
  };
  std::ranges::copy(read("layer_multipliers", config_.order, INT64_MAX), lookup_.multipliers);
  std::vector<NgramHead> heads;
  std::int64_t rows = 0;
  for (const std::int64_t size :
       read("ngram_heads_vocab_sizes", config_.heads(), INT_MAX / 2 / config_.heads())) {
    heads.push_back({2 + static_cast<int>(heads.size()) / config_.heads_per_order, rows, size});
    rows += size;
  }
  loader.tensors().ignore(b.name("ngram_heads_offsets"));
  lookup_.heads = loader.upload(heads);
  lookup_.eos = config_.eos;
  return rows;
}

void NgramEmbedding::operator()(const Forward& f, Matrix streams) const {
  const Buffers& buffers = f[buffers_];
  const Matrix queries = buffers.queries.first(streams.rows);
  const Matrix gated = buffers.gated.first(streams.rows);
  NgramLookupOp lookup = lookup_;
  lookup.pass = state_.pass(f, buffers.raw);
  lookup.table = static_cast<const LookupTable&>(*table_).rows();
  lookup.out = buffers.embedded.first(streams.rows);

  f.enqueue(StoreTokenIdsOp{lookup.pass});
  f.enqueue(lookup);
  const Matrix projected = projection_(f, lookup.out, buffers.projected);
  key_norm_(f, projected, projected);
  query_norm_(f, streams, queries);
  f.enqueue(NgramGateOp{queries, projected, gated});
  conv_norm_(f, gated, buffers.raw);
  f.enqueue(NgramConvOp{lookup.pass, filters_, config_.order, gated, streams});
  f.enqueue(SaveDeltaInputsOp{lookup.pass});
}

}  // namespace forerun
