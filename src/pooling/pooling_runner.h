#pragma once

#include <map>
#include <memory>
#include <vector>

#include "backend/downloader.h"
#include "pooling/pooling_input.h"
#include "pooling/pooling_model.h"

namespace forerun {

// Runs waiting texts in their order, packed into batches without padding. A text that is longer than a batch
// runs alone, in chunks; only a decoder has such texts. No KV is kept after a text.
class PoolingRunner {
 public:
  struct Limits {
    int max_length;
    int max_batch;  // texts
    int rows;

    int blocks() const;
  };
  struct Pooled {
    RequestId id;
    std::shared_ptr<const PoolingInput> input;
    std::vector<float> state;
  };

  // Fits the limits into the free memory.
  static Limits choose_limits(const PoolingModel& model, const PoolingSpec& spec,
                              const EngineOptions& options, const Notify& notify);

  PoolingRunner(const PoolingModel& model, const PoolingSpec& spec, const Limits& limits);

  std::size_t bytes() const { return arena_.bytes(); }
  int unfinished() const { return static_cast<int>(waiting_.size()); }
  int in_next_batch() const { return static_cast<int>(plan().size()); }
  // Ids must ascend.
  void add(RequestId id, std::shared_ptr<const PoolingInput> input) { waiting_[id] = {std::move(input)}; }
  void cancel(RequestId id) { waiting_.erase(id); }
  // Runs one batch, and returns the texts that it has finished.
  std::vector<Pooled> step();

 private:
  struct Text {
    std::shared_ptr<const PoolingInput> input;
    int done = 0;  // tokens of earlier chunks
  };
  struct Buffers {
    Buffers(Arena& arena, const PoolingModel& model, int hidden, const Limits& limits);

    PoolingModel::Memory memory;
    Batch causal;
    Batch whole;
    DeviceSpan<Token> tokens;
    DeviceSpan<int> token_types;
    Matrix pooled;
  };

  std::vector<SequenceRows> plan() const;
  void upload_batch(const std::vector<SequenceRows>& runs);

  const PoolingModel& model_;
  Pooling pooling_;
  Limits limits_;
  Arena arena_;
  Buffers buffers_;
  Downloader downloader_;
  std::map<RequestId, Text> waiting_;
};

}  // namespace forerun
