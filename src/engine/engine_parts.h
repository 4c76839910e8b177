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

// An Engine's model, drafter and request state. Later members refer to earlier ones.
class Engine::Parts {
 public:
  static std::unique_ptr<Parts> load(const EngineOptions& options);
  // In `local`, hub ids have already been resolved to local paths.
  Parts(EngineOptions local, std::shared_ptr<DeviceContext> opened);

  EngineCore& core() const;
  void update_weights(std::vector<NamedTensor> changed, WeightsOf owner);
  std::exception_ptr take_drafter_failure() const {
    return custom_drafter != nullptr ? custom_drafter->take_failure() : nullptr;
  }

  EngineOptions options;
  Notify notify;
  Notify notify_once = each_once(notify);
  std::shared_ptr<DeviceContext> device;  // reused if loading is retried with a cached revision
  ModelFolder folder;
  ModelText text;
  LoadedModel loaded;
  std::optional<int> max_depth;  // the drafter's; a copy, since prepare() may run during a reload
  TreeShape tree;
  Limits limits;
  std::unique_ptr<Drafter> drafter;
  FunctionDrafter* custom_drafter = nullptr;  // `drafter`, if it is the user's draft function
  EngineInfo info;
  OpenRequests requests{text};
  std::optional<DrafterWatch> watch;

 private:
  void create_core();

  std::unique_ptr<EngineCore> core_;
};

}  // namespace forerun
