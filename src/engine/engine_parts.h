#pragma once

#include "draft/function_drafter.h"
#include "engine/drafter_watch.h"
#include "engine/open_requests.h"
#include "load/device_context.h"
#include "load/drafter_setup.h"
#include "load/loaded_model.h"
#include "load/model_text.h"
#include "runtime/engine_core.h"

namespace forerun {

// What an engine loads, and loads again for new weights. Later members refer to earlier ones.
class Engine::Parts {
 public:
  static std::unique_ptr<Parts> load(const EngineOptions& options);
  // `local` names paths, and no hub ids.
  Parts(EngineOptions local, std::shared_ptr<DeviceContext> opened);

  EngineCore& core() const;
  void update_weights(std::vector<NamedTensor> changed, WeightsOf owner);
  std::exception_ptr take_drafters_failure() const {
    return own_drafter != nullptr ? own_drafter->take_failure() : nullptr;
  }

  EngineOptions options;
  Notify notify;
  Notify tell_once = each_once(notify);
  std::shared_ptr<DeviceContext> shared_device;  // it outlives a failed try to load an update
  DeviceContext& device = *shared_device;
  ModelFolder folder;
  ModelText text;
  LoadedModel loaded;
  std::optional<int> deepest;  // of its trees, for threads that prepare requests while it is replaced
  TreeShape tree;
  Limits limits;
  std::unique_ptr<Drafter> drafter;
  FunctionDrafter* own_drafter = nullptr;  // the same, if it is the user's
  EngineInfo info;
  OpenRequests requests{text};
  std::optional<DrafterWatch> watch;

 private:
  void start_rounds();
  EngineInfo describe() const;

  std::unique_ptr<EngineCore> core_;
};

}  // namespace forerun
