#pragma once

#include <functional>
#include <memory>
#include <optional>

#include "comm/ranks.h"
#include "forerun/engine.h"
#include "io/hub.h"
#include "models/decoder_spec.h"

namespace forerun {

// Whether an engine with these options loads the drafter that they name.
inline bool loads_drafter(const EngineOptions& options) {
  return !options.draft_function && options.draft_tokens != 0;
}

// Turns the model, the drafter and the adapter of one start-up into paths, and downloads them if need be.
class Sources {
 public:
  struct Needs {
    bool drafter = true;
    bool weights = true;               // whether the model's weights are needed
    std::optional<DecoderSpec> shape;  // stands in for a model that has no files
    bool tree = false;                 // a neural drafter must follow options.tree
  };

  explicit Sources(const EngineOptions& options)
      : Sources(options, {.drafter = loads_drafter(options), .tree = !options.tree.empty()}) {}
  Sources(EngineOptions options, Needs needs);

  // Reads the model's config, and downloads no weights.
  DecoderSpec spec();

  // Calls `use` with options that name paths. If it throws an Error for an update, it is called again with
  // the cached revision; the cache's refs move once it has returned. All `ranks`, which may be null, must
  // call this. They get the same commits, and drop an update together.
  void load(Ranks* ranks, const std::function<void(const EngineOptions& local)>& use);

 private:
  EngineOptions fetch();
  void refuse_before_weights();
  void load_together(Ranks& ranks, const std::function<void(const EngineOptions& local)>& use);
  bool ranks_agree(Ranks& ranks);
  void agree_on_commits(Ranks& ranks);

  EngineOptions options_;
  Needs needs_;
  Hub hub_;
  std::unique_ptr<Source> model_;  // each is null if it is not needed
  std::unique_ptr<Source> adapter_;
  std::unique_ptr<Source> drafter_;
};

}  // namespace forerun
