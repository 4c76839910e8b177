#pragma once

#include "engine/engine_parts.h"
#include "load/device_context.h"
#include "pooling/pooling_head.h"
#include "pooling/pooling_runner.h"

namespace forerun {

// The model and the waiting texts of an Engine that embeds or reranks. Later members refer to earlier ones.
class Pooler final : public EngineParts {
 public:
  // In `local`, hub ids have already been resolved to local paths.
  Pooler(const EngineOptions& local, PoolingSpec spec, const std::shared_ptr<DeviceContext>& device);

  const EngineInfo& info() const override { return info_; }
  const ModelText& text() const override { return text_; }
  Prepared prepare(const Request& request, const std::stop_token& stop) const override;
  RequestId start(const Prepared& prepared, int choice) override;
  void cancel(RequestId id) override { runner_.cancel(id); }
  int unfinished() const override { return runner_.unfinished(); }
  std::vector<Update> step() override;
  EngineLoad load() const override;
  void update_weights(std::vector<NamedTensor> tensors, WeightsOf owner) override;

 private:
  Notify notify_;
  std::shared_ptr<DeviceContext> device_;
  PoolingSpec spec_;
  ModelText text_;
  PoolingTokenizer tokenizer_;
  std::unique_ptr<Tensors> tensors_;
  PoolingHead head_;
  PoolingModel model_;
  PoolingRunner::Limits limits_;
  PoolingRunner runner_;
  EngineInfo info_;
  RequestId next_id_ = 0;
};

}  // namespace forerun
