#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "load/device_context.h"
#include "load/drafter_folder.h"
#include "load/options.h"

namespace forerun {

struct ModelFolder {
  std::filesystem::path path;
  DecoderSpec spec;
};

// Reads the config of a folder or a GGUF file. For a hub id, Sources gives the path.
ModelFolder open_model_folder(const std::filesystem::path& path);

// The one load sequence, which the engine, `forerun bench` and `forerun inspect` share: the checkpoint, its
// adapter, the target, and then the neural drafter.
class LoadedModel {
 public:
  // `options` must name local paths, not hub ids. `weights`, if given, replace the folder's.
  LoadedModel(EngineOptions options, const DeviceContext& device, ModelFolder folder,
              std::unique_ptr<Tensors> weights = nullptr);

  // Loads the neural drafter that the options ask for, if any. Under "auto", a drafter that fails to load or
  // would shorten the context is left out, with a notice.
  void load_drafter();
  // Loads this drafter in place of the present one.
  void load_drafter(DrafterFolder folder);

  // Checks new weights and holds them for reload(). Nothing changes if they are refused.
  void replace_tensors(std::vector<NamedTensor> changed, WeightsOf owner);
  // Reloads what has changed. The old weights are freed first, so that the device needs no room for both.
  void reload();

  // Identifies the weights and the adapter, for ranks to compare.
  std::string fingerprint() const;

  const Model& model() const { return *model_; }
  Tensors& tensors() const { return *tensors_; }
  const DraftModel* neural() const { return neural_.get(); }  // null without a neural drafter
  bool drafts_itself() const { return drafts_itself_; }
  const std::optional<DrafterFolder>& drafter_folder() const { return drafter_folder_; }

 private:
  void load_target();
  void load_self_drafter();
  void load_trained_drafter();
  void choose_drafter();
  bool try_drafter(const std::string& candidate, const std::function<void()>& load);

  EngineOptions options_;
  Notify notify_;
  const DeviceContext& device_;
  ModelFolder folder_;
  std::unique_ptr<Tensors> tensors_;
  std::unique_ptr<Model> model_;
  std::optional<HostLayers> host_layers_;  // of the first load, which a reload keeps
  bool is_target_stale_ = false;
  std::optional<DrafterFolder> drafter_folder_;
  bool drafts_itself_ = false;
  std::unique_ptr<DraftModel> neural_;
};

// False if LoadedModel::load_drafter() is sure to load none. It calls `headers` only if it needs the tensors'
// names, and refuses --draft mtp without an MTP layer.
bool may_load_drafter(const EngineOptions& options, const DecoderSpec& target,
                      const std::function<const Tensors&()>& headers);

}  // namespace forerun
