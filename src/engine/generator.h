#pragma once

#include "draft/function_drafter.h"
#include "engine/drafter_watch.h"
#include "engine/engine_parts.h"
#include "engine/open_requests.h"
#include "load/drafter_setup.h"
#include "load/loaded_model.h"
#include "runtime/engine_core.h"

namespace forerun {

// The model, drafter and request state of an Engine that generates. Later members refer to earlier ones.
class Generator final : public EngineParts {
 public:
  // In `local`, hub ids have already been resolved to local paths.
  Generator(EngineOptions local, const std::shared_ptr<DeviceContext>& device);

  const EngineInfo& info() const override { return info_; }
  const ModelText& text() const override { return text_; }
  Prepared prepare(const Request& request, const std::stop_token& stop) const override;
  RequestId start(const Prepared& prepared, int choice) override;
  void cancel(RequestId id) override;
  int unfinished() const override { return requests_.size(); }
  std::vector<Update> step() override;
  EngineLoad load() const override;
  void update_weights(std::vector<NamedTensor> tensors, WeightsOf owner) override;
  void check_drafter() override;
  void require_same_on_all_ranks() const override;
  void follow() override { core().follow(); }

 private:
  EngineCore& core() const;
  void create_core();
  std::exception_ptr take_drafter_failure() const {
    return custom_drafter_ != nullptr ? custom_drafter_->take_failure() : nullptr;
  }

  EngineOptions options_;
  Notify notify_;
  Notify notify_once_ = each_once(notify_);
  std::shared_ptr<DeviceContext> device_;
  std::string files_identity_;  // for --kv-dir
  ModelFolder folder_;
  ModelText text_;
  LoadedModel loaded_;
  std::optional<int> max_depth_;  // the drafter's; a copy, since prepare() may run during a reload
  TreeShape tree_;
  Limits limits_;
  std::unique_ptr<Drafter> drafter_;
  FunctionDrafter* custom_drafter_ = nullptr;  // `drafter_`, if it is the user's draft function
  EngineInfo info_;
  OpenRequests requests_{text_};
  std::optional<DrafterWatch> watch_;
  std::unique_ptr<KvFolder> kv_folder_;  // null without --kv-dir
  std::unique_ptr<EngineCore> core_;
};

}  // namespace forerun
