#include "pooling/pooling_runner.h"

#include <algorithm>

#include "base/fail.h"

namespace forerun {

// Each text of a batch starts in a block of its own.
int PoolingRunner::Limits::blocks() const {
  return std::max(ceil_div(max_length, kBlockTokens), rows / kBlockTokens + max_batch);
}

PoolingRunner::Limits PoolingRunner::choose_limits(const PoolingModel& model, const PoolingSpec& spec,
                                                   const EngineOptions& options, const Notify& notify) {
  const Backend& backend = model.stack().backend();
  const BackendTraits& traits = backend.traits();
  // A GPU needs many rows to be busy with such small matrices. A CPU's rows should stay in its cache.
  const int rows = options.prefill_chunk.value_or(traits.host_visible_memory ? 512 : 8 * kLargeChunkStep);
  const int wanted = options.max_model_len.value_or(spec.max_length);
  for (int length = wanted;; length /= 2) {
    const Limits limits{length, options.max_batch.value_or(traits.host_visible_memory ? 64 : 512),
                        spec.is_encoder() ? std::max(rows, length) : rows};
    Arena counting = Arena::counting();
    const Buffers buffers(counting, model, spec.hidden, limits);
    if (counting.bytes() <= backend.free_memory() / 10 * 9) {
      if (length < wanted)
        notify(fmt::format("the free memory limits a text to {} tokens, not {}", length, wanted));
      return limits;
    }
    if (options.max_model_len || length <= rows)
      fail(
          "not enough memory: texts of {} tokens need {}, and {} is free; lower --max-model-len or "
          "--prefill-chunk",
          length, format_bytes(static_cast<double>(counting.bytes())),
          format_bytes(static_cast<double>(backend.free_memory())));
  }
}

PoolingRunner::Buffers::Buffers(Arena& arena, const PoolingModel& model, int hidden, const Limits& limits)
    : memory(model.allocate(arena, {hidden, limits.rows, limits.max_length}, limits.blocks())),
      causal{.runs = arena.span<SequenceRows>(limits.max_batch),
             .blocks = arena.table<int>(limits.max_batch, ceil_div(limits.max_length, kBlockTokens))},
      whole(causal),
      tokens(arena.span<Token>(limits.rows)),
      token_types(arena.span<int>(limits.rows)),
      pooled(arena.matrix(DType::kF32, limits.max_batch, hidden)) {
  for (Batch* batch : {&causal, &whole}) {
    batch->rows = arena.span<Row>(limits.rows);
    batch->near_cells = arena.table<int>(limits.rows, kNearKeys);
  }
}

PoolingRunner::PoolingRunner(const PoolingModel& model, const PoolingSpec& spec, const Limits& limits)
    : model_(model),
      pooling_(spec.pooling),
      limits_(limits),
      arena_(model.stack().backend()),
      buffers_(arena_, model, spec.hidden, limits),
      downloader_(model.stack().backend()) {}

// Run i is the i-th waiting text, in slot i.
std::vector<SequenceRows> PoolingRunner::plan() const {
  std::vector<SequenceRows> runs;
  int rows = 0;
  for (const auto& [id, text] : waiting_) {
    const auto slot = static_cast<int>(runs.size());
    const auto length = static_cast<int>(text.input->tokens.size());
    if (slot == limits_.max_batch || (slot > 0 && rows + length > limits_.rows)) break;
    runs.push_back({.slot = slot,
                    .cached = text.done,
                    .rows = std::min(length - text.done, limits_.rows),
                    .first_row = rows,
                    .is_prefill = true});
    rows += length;  // counting the whole length keeps other texts out of a chunked text's batch
  }
  return runs;
}

void PoolingRunner::upload_batch(const std::vector<SequenceRows>& runs) {
  const DeviceTable<int> tables = buffers_.causal.blocks;
  std::vector<Token> tokens;
  std::vector<int> types;
  std::vector<int> blocks;
  int next_block = 0;
  auto text = waiting_.begin();
  for (const SequenceRows& run : runs) {
    const PoolingInput& input = *(text++)->second.input;
    for (int i = run.cached; i < run.cached + run.rows; ++i) {
      tokens.push_back(input.tokens[i]);
      types.push_back(i >= input.first_of_document ? 1 : 0);
    }
    blocks.resize(std::size_t{1} * run.slot * tables.width);
    for (int i = 0; i < run.cached + run.rows; i += kBlockTokens) blocks.push_back(next_block++);
  }
  Backend& backend = model_.stack().backend();
  upload(backend, buffers_.causal.runs, runs);
  upload(backend, buffers_.tokens, tokens);
  upload(backend, buffers_.token_types, types);
  upload(backend, {tables.data, limits_.max_batch * tables.width}, blocks);
}

std::vector<PoolingRunner::Pooled> PoolingRunner::step() {
  const std::vector<SequenceRows> runs = plan();
  if (runs.empty()) return {};
  upload_batch(runs);
  const int rows = runs.back().first_row + runs.back().rows;
  const Matrix pooled = buffers_.pooled.first(static_cast<int>(runs.size()));
  Batch causal = buffers_.causal;
  Batch whole = buffers_.whole;
  causal.runs = whole.runs = causal.runs.first(pooled.rows);
  causal.rows = causal.rows.first(rows);
  whole.rows = whole.rows.first(rows);
  causal.prefill_rows = rows;
  whole.shares_keys = true;

  model_.stack().enqueue(LayOutPromptsOp{buffers_.tokens, causal, whole});
  model_.forward(causal, whole, buffers_.token_types, buffers_.memory);
  model_.stack().enqueue(PoolOp{pooling_, causal.runs, buffers_.memory.states, pooled});
  Matrix on_host = pooled;
  on_host.data = downloader_.fetch(pooled.data, sizeof(float) * pooled.rows * pooled.stride);

  std::vector<Pooled> finished;
  for (const SequenceRows& run : runs) {
    auto& [id, text] = *waiting_.begin();
    text.done += run.rows;
    if (text.done < std::ssize(text.input->tokens)) break;
    std::vector<float> state(on_host.row<float>(run.slot), on_host.row<float>(run.slot) + pooled.cols);
    for (float& value : state) value /= pooling_ == Pooling::kMean ? static_cast<float>(text.done) : 1;
    finished.push_back({id, std::move(text.input), std::move(state)});
    waiting_.erase(waiting_.begin());
  }
  return finished;
}

}  // namespace forerun
