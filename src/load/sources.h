#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>

#include "forerun/engine.h"
#include "io/hub.h"
#include "load/device_context.h"
#include "load/options.h"
#include "models/decoder_spec.h"

namespace forerun {

// Resolves the model, the drafter and the adapter to local paths, and downloads them from the hub if needed.
class Sources {
 public:
  struct Needs {
    bool drafter = true;
    bool weights = true;
    std::optional<DecoderSpec> shape;  // for a model without files, as in `bench --random-weights`
    bool tree = false;                 // options.tree is a static tree, which needs a neural drafter
    bool images = false;               // a GGUF model's mmproj file is found, unless options.mmproj names it
  };

  explicit Sources(const EngineOptions& options)
      : Sources(options, {.drafter = loads_drafter(options),
                          .tree = !options.tree.empty(),
                          .images = !options.language_model_only}) {}
  Sources(EngineOptions options, Needs needs);

  // Reads the model's config, and downloads no weights.
  DecoderSpec spec();

  // Calls `use` with options that name local paths. If it throws an Error on a newly downloaded revision, it
  // is called again with the cached one; the hub cache's refs move only after it has returned. With several
  // ranks, all must call this: they get the same commits, and fall back together.
  void load(const DeviceContext& device, const std::function<void(const EngineOptions& local)>& use);

 private:
  EngineOptions fetch();
  std::string fetch_mmproj(const EngineOptions& local);
  void fetch_and_use(const std::function<void(const EngineOptions& local)>& use);
  void check_before_download();
  void load_together(const DeviceContext& device, const std::function<void(const EngineOptions& local)>& use);
  bool ranks_agree(Peers& world);

  EngineOptions options_;
  Needs needs_;
  Hub hub_;
  std::unique_ptr<Source> model_;  // each is null if it is not needed
  std::unique_ptr<Source> adapter_;
  std::unique_ptr<Source> drafter_;
  std::map<std::string, std::string> found_mmprojs_;  // by the model's path; empty where there is none
};

}  // namespace forerun
