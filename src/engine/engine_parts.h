#pragma once

#include <memory>
#include <variant>

#include "engine/preparation.h"
#include "pooling/pooling_input.h"

namespace forerun {

// What an Engine does for its task: a Generator, or a Pooler for embeddings and reranking. The functions mean
// what Engine's do.
class EngineParts {
 public:
  using Prepared = std::variant<std::shared_ptr<const Preparation>, std::shared_ptr<const PoolingInput>>;

  virtual ~EngineParts() = default;

  virtual const EngineInfo& info() const = 0;
  virtual const ModelText& text() const = 0;

  // `request` suits the task, and `prepared` is from this prepare().
  virtual Prepared prepare(const Request& request, const std::stop_token& stop) const = 0;
  virtual RequestId start(const Prepared& prepared, int choice) = 0;
  virtual void cancel(RequestId id) = 0;
  virtual int unfinished() const = 0;
  virtual std::vector<Update> step() = 0;
  virtual EngineLoad load() const = 0;
  virtual void update_weights(std::vector<NamedTensor> tensors, WeightsOf owner) = 0;

  virtual void check_drafter() {}
  // Each rank drafts and samples for itself, and relies on getting the same bits as the others.
  virtual void require_same_on_all_ranks() const {}
  virtual void follow() {}  // on every rank but the first
};

}  // namespace forerun
