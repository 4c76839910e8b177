#include "layers/compressed_kv.h"

#include <algorithm>
#include <bit>

namespace forerun {
namespace {

EntryMap entries_of(int ratio, const CompressedCells& cells, const Batch& batch) {
  if (ratio == 0) return {};
  return {std::countr_zero(static_cast<unsigned>(ratio)), batch.blocks, 2 * cells.token_cells,
          cells.token_cells};
}

struct CompressedCache final : Cache {
  struct Shape {
    int key_width;
    int input_width;
    int ratio;
    bool expires;
    bool operator==(const Shape&) const = default;
  } shape;

  void allocate(Arena& arena, const Backend& /*backend*/, const CacheSizes& sizes,
                Caches& caches) const override {
    CompressedCells& own = caches.compressed[index];
    own.key_cells = own.token_cells = kBlockTokens * (shape.expires ? sizes.window_blocks : sizes.blocks);
    if (shape.ratio > 0)
      own.key_cells += own.token_cells + sizes.blocks * entries_of(shape.ratio, own, {}).per_block();
    const auto table = [&](int cells, int width) {
      return DeviceTable<Bf16>{static_cast<Bf16*>(arena.raw(sizeof(Bf16) * layers * cells * width)), width};
    };
    own.keys = table(own.key_cells, shape.key_width);
    const auto add_region = [&](EntryKind kind, DeviceTable<Bf16> cells, int first, int per_block,
                                int in_layer) {
      const std::size_t cell = sizeof(Bf16) * cells.width;
      caches.regions.push_back({kind, cells.data != nullptr ? cells[first].data : nullptr, cell * per_block,
                                layers, cell * in_layer});
    };
    const EntryKind tokens = shape.expires ? kWindowEntry : kBlockEntry;
    add_region(tokens, own.keys, 0, kBlockTokens, own.key_cells);
    if (shape.ratio == 0) return;
    own.inputs = table(own.token_cells, shape.input_width);
    add_region(tokens, own.inputs, 0, kBlockTokens, own.token_cells);
    const EntryMap entries = entries_of(shape.ratio, own, {});
    add_region(kBlockEntry, own.keys, entries.first_stored, entries.per_block(), own.key_cells);
  }

  void commit(const Forward& f, DeviceSpan<Outcome> outcomes) const override {
    const CompressedCells& own = f.caches.compressed[index];
    const Batch batch = shape.expires ? f.in_window_blocks(f.batch) : f.batch;
    const std::int64_t layer_size = std::int64_t{own.key_cells} * own.keys.width;
    f.enqueue(MlaMoveKvOp{batch, outcomes, own.keys, layers, layer_size});
    if (shape.ratio == 0) return;
    f.enqueue(
        MlaMoveKvOp{batch, outcomes, own.inputs, layers, std::int64_t{own.token_cells} * own.inputs.width});
    f.enqueue(
        MlaMoveKvOp{batch, outcomes, own.keys, layers, layer_size, entries_of(shape.ratio, own, f.batch)});
  }
};

DeviceTable<Bf16> of_layer(DeviceTable<Bf16> all, int cells, int layer) {
  return {all.data + std::int64_t{layer} * cells * all.width, all.width};
}

}  // namespace

CompressedKv::CompressedKv(const Builder& b, const CompressedKvConfig& c, const NormConfig& norm)
    : config_(c), rope_(b.rope(c.rope)), window_(b.window(c.window)), space_(declare_mla_space(b, 2)) {
  check_mla_support(b, c.shape);
  if (const int cp = b.options().layout.cp; cp > 1)
    b.refuse_layout(fmt::format("--cp is {}, but compressed attention takes its tokens in order", cp));
  if (b.options().kv_shards > 1)
    b.refuse_layout("--dcp cannot shard this model's KV: it is compressed from neighbouring tokens");
  if (c.ratio > 0) declare_compressors(b, norm.size);
  const int inputs = c.ratio > 0 ? compressors_.back().first_input + 2 * compressors_.back().values() : 0;
  if (c.ratio > 0) inputs_ = b.f32("compressor inputs", inputs);
  const int kept = std::max(c.window, c.shape.index_heads > 0 ? 2 * c.ratio : c.ratio);
  const bool expires = kept < b.options().expire_windows_below;
  const Cache& cache = b.add_to_cache<CompressedCache>({c.shape.cell_width(), inputs, c.ratio, expires});
  location_ = {cache.index, cache.layers - 1, expires};
  b.stats().attention.push_back(
      {.heads = {c.shape.heads, 1, c.shape.rope_dim},
       .window = c.ratio > 0 ? kept : window_,
       .kv = location_,
       .rope_base = c.rope.base,
       .mla = c.shape,
       .ratio = c.ratio,
       .compressor_bytes = c.ratio > 0 ? 2.0 * (inputs + c.shape.cell_width()) : 0});
  b.on_load([this, b, norm](WeightLoader& loader) {
    norm_ = {loader.vector(b.name("kv_norm.weight"), config_.shape.v_dim), norm.epsilon};
  });
}

void CompressedKv::declare_compressors(const Builder& b, int hidden) {
  const MlaShape& shape = config_.shape;
  const bool has_indexer = shape.index_heads > 0;
  compressors_.push_back({.width = shape.v_dim,
                          .overlaps = has_indexer,
                          .first_rotated = shape.kv_lora_rank,
                          .rotated_out = shape.rope_offset()});
  if (const int plain = shape.index_head_dim - shape.rope_dim; has_indexer) {
    compressors_.push_back({.width = shape.index_head_dim,
                            .overlaps = true,
                            .first_input = 2 * compressors_[0].values(),
                            .first_rotated = plain,
                            .first_out = shape.key_width(),
                            .rotated_out = shape.key_width() + plain});
  }
  std::vector<LinearPart> parts;
  for (int i = 0; i < std::ssize(compressors_); ++i) {
    const std::string module = i == 0 ? "compressor." : "indexer.compressor.";
    for (const char* matrix : {"wkv", "wgate"}) parts.push_back({module + matrix, compressors_[i].values()});
    b.on_load([this, i, prefix = b.name(module)](WeightLoader& loader) {
      Compressor& own = compressors_[i];
      own.biases = loader.upload(loader.array(prefix + "ape", {config_.ratio, own.values()})).data;
      own.scale = loader.vector(prefix + "norm.weight", own.width);
    });
  }
  compressor_inputs_ = std::make_unique<Linear>(b, parts, hidden, LinearOptions{.stays_bf16 = true});
}

Batch CompressedKv::in_own_blocks(const Forward& f, const Batch& batch) const {
  return location_.expires ? f.in_window_blocks(batch) : batch;
}

DeviceTable<Bf16> CompressedKv::keys(const Forward& f) const {
  const CompressedCells& cells = f.caches.compressed[location_.cache];
  return of_layer(cells.keys, cells.key_cells, location_.layer);
}

void CompressedKv::store(const Forward& f, Matrix in, Matrix vectors) const {
  const Batch batch = in_own_blocks(f, f.batch);
  f.enqueue(WindowMlaStoreOp{config_.shape, batch.rows, f.workspace.rotations[rope_], vectors, norm_.scale,
                             norm_.epsilon, keys(f), config_.rounds_to_fp8});
  if (!compressor_inputs_) return;
  const CompressedCells& cells = f.caches.compressed[location_.cache];
  const DeviceTable<Bf16> cached = of_layer(cells.inputs, cells.token_cells, location_.layer);
  const Matrix inputs = (*compressor_inputs_)(f, in, f[inputs_]);
  f.enqueue(StoreCellsOp{batch.rows, inputs, 0, inputs.cols, cached});
  f.enqueue(CompressOp{.batch = batch,
                       .entries = entries_of(config_.ratio, cells, f.batch),
                       .inputs = cached,
                       .compressors = {compressors_.front(), compressors_.back()},
                       .count = static_cast<int>(compressors_.size()),
                       .epsilon = norm_.epsilon,
                       .frequencies = f.stack.rope_frequencies(rope_),
                       .magnitude = config_.rope.magnitude,
                       .interleaved_rope = true,
                       .pooled = inputs,
                       .cells = keys(f)});
}

MlaAttentionOp CompressedKv::attention(const Forward& f) const {
  return {.batch = in_own_blocks(f, f.attended_batch()),
          .cells = keys(f),
          .window = window_,
          .scratch = f[space_].scratch,
          .max_length = f[space_].max_length,
          .entries = entries_of(config_.ratio, f.caches.compressed[location_.cache], f.batch)};
}

}  // namespace forerun
