#include "forerun/engine.h"

#include <map>
#include <utility>

#include "base/fail.h"
#include "base/stopwatch.h"
#include "engine/drafter_watch.h"
#include "engine/drafters.h"
#include "engine/jobs.h"
#include "engine/loading.h"
#include "engine/model_text.h"
#include "engine/sizing.h"
#include "engine/transcript.h"

namespace forerun {

class Engine::Parts {
 public:
  Parts(const EngineOptions& options, Notify tell)
      : notify(std::move(tell)),
        backend(choose_backend(options, notify)),
        folder(open_model_folder(options, true)),
        text(folder.path, folder.config.vocabulary, notify),
        tensors(open_stored_tensors(folder.path, Role::kTarget, notify)),
        model(*backend, folder.config, *tensors, notify),
        neural(load_draft_model(options, model, *tensors, notify)),
        tree(static_tree(options.tree, neural.get())),
        limits(choose_limits(model, neural.get(), options, notify)),
        drafter(make_drafter(model, neural.get(), options.with_lookup, limits)),
        generator(model, limits, text.eos_tokens(), drafter.get()),
        info{.device = backend->traits().name,
             .hardware = backend->traits().detail,
             .drafter = drafter ? drafter_name(neural.get(), options.with_lookup) : "none",
             .max_model_len = limits.max_length,
             .max_batch = limits.max_batch,
             .default_sampling = text.default_sampling(),
             .samples_by_default = text.samples_by_default()} {
    if (neural) watch.emplace(notify, options.draft != "auto");
    if (drafter && !neural && !options.with_lookup)
      notify("--no-lookup is ignored, since lookup is the only drafter");
  }

  Notify notify;
  std::unique_ptr<Backend> backend;
  ModelFolder folder;
  ModelText text;
  std::unique_ptr<Tensors> tensors;
  Model model;
  std::unique_ptr<DraftModel> neural;
  TreeShape tree;
  Limits limits;
  std::unique_ptr<Drafter> drafter;
  Generator generator;
  EngineInfo info;
  std::map<RequestId, Transcript> transcripts;
  Stopwatch clock;
  std::optional<DrafterWatch> watch;
};

Engine::Engine(const EngineOptions& options) {
  check_options(options);
  parts_ = std::make_unique<Parts>(options, notifier_of(options));
}

Engine::Engine(Engine&&) noexcept = default;
Engine& Engine::operator=(Engine&&) noexcept = default;
Engine::~Engine() = default;

const EngineInfo& Engine::info() const { return parts_->info; }

int Engine::unfinished() const { return static_cast<int>(parts_->transcripts.size()); }

RequestId Engine::submit(const Request& request) {
  std::optional<Detokenizer> detokenizer;
  if (const auto& tokenizer = parts_->text.tokenizer()) {
    detokenizer.emplace(*tokenizer, !std::holds_alternative<Chat>(request.prompt));
  } else if (!request.sampling.stop.empty()) {
    fail("stop strings need a tokenizer.json, which the model lacks; add it to the folder");
  }
  std::vector<Token> prompt = parts_->text.encode(request.prompt);
  Job job = make_job(prompt, request.sampling, parts_->folder.config.vocabulary, parts_->limits.max_length);
  job.tree = request.tree.empty() ? parts_->tree : static_tree(request.tree, parts_->neural.get());
  check_range("draft_tokens", request.draft_tokens, 0, kMaxNodes - 1);
  job.max_nodes = request.draft_tokens.value_or(kMaxNodes - 1) + 1;
  const RequestId id = parts_->generator.add(std::move(job));
  parts_->transcripts.try_emplace(id, std::move(prompt), std::move(detokenizer), request.sampling.stop);
  return id;
}

void Engine::cancel(RequestId id) {
  parts_->generator.cancel(id);
  parts_->transcripts.erase(id);
}

std::vector<Update> Engine::step() {
  const double start = parts_->clock.seconds();
  const StepReport report = parts_->generator.step();
  const double end = parts_->clock.seconds();
  for (const auto& [id, cached] : report.admitted) parts_->transcripts.at(id).note_admission(start, cached);
  std::vector<Update> updates;
  for (const Progress& progress : report.progress) {
    if (parts_->watch) parts_->watch->add(progress);
    updates.push_back(parts_->transcripts.at(progress.id).add(progress, end));
    if (updates.back().completion) cancel(progress.id);  // after a stop string, the device would go on
  }
  return updates;
}

}  // namespace forerun
