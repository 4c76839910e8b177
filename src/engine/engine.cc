#include "forerun/engine.h"

#include <map>
#include <utility>

#include "base/fail.h"
#include "base/stopwatch.h"
#include "draft/function_drafter.h"
#include "engine/drafter_watch.h"
#include "engine/drafters.h"
#include "engine/formats.h"
#include "engine/jobs.h"
#include "engine/loading.h"
#include "engine/preparation.h"
#include "engine/site.h"
#include "engine/sizing.h"

namespace forerun {

struct PreparedRequest::Contents : Preparation {};

const std::vector<Token>& PreparedRequest::prompt_token_ids() const { return contents_->job.tokens; }

class Engine::Parts {
 public:
  Parts(EngineOptions given, Notify tell)
      : options(std::move(given)),
        notify(std::move(tell)),
        site(open_site(
            options, [&] { return open_model_folder(options, false).config; }, notify)),
        folder(open_model_folder(options, true)),
        text(folder.path, folder.config.vocabulary, notify, options.chat_template),
        tensors(with_adapter(open_stored_tensors(folder.path, Role::kTarget, notify), options, notify)) {
    load_model(tell_once);
    neural = load_draft_model(options, *model, *tensors, notify, &drafter_folder);
    tree = static_tree(options.tree, neural.get());
    limits = choose_limits(*model, neural.get(), options, notify);
    start_rounds();
    info = {.device = site.backend->traits().name,
            .hardware = site.backend->traits().detail,
            .drafter = own_drafter != nullptr ? "custom"
                       : drafter              ? drafter_name(neural.get(), options.with_lookup)
                                              : "none",
            .max_model_len = limits.max_length,
            .max_batch = limits.max_batch * generator().replicas(),
            .default_sampling = text.default_sampling(),
            .samples_by_default = text.samples_by_default(),
            .memory = describe_memory(*model, neural.get(), limits)};
    if (site.ranks) {
      check_agreement(*model,
                      fmt::format("the model {}, --quant {}, --kv-cache-dtype {} and the drafter {}",
                                  fingerprint_of(*tensors, folder.config.hidden) + describe_adapter(options),
                                  options.quant, options.kv_cache_dtype, info.drafter),
                      limits);
    }
    if (neural) watch.emplace(notify, options.draft != "auto");
    if (drafter && !neural && own_drafter == nullptr && !options.with_lookup)
      notify("--no-lookup is ignored, since lookup is the only drafter");
  }

  Generator& generator() const {
    if (!generator_)
      fail("the engine has no weights, since loading new ones failed; call update_weights again");
    return *generator_;
  }

  // The old weights go first, so that a device needs no room for both.
  void update_weights(std::vector<NamedTensor> changed, WeightsOf owner) {
    const bool shares_files = drafter_folder && !drafter_folder->prefix.empty();
    if (owner == WeightsOf::kDrafter && !drafter_folder)
      fail("the drafter \"{}\" has no weights of its own to update; start the engine with a trained one",
           info.drafter);
    if (shares_files) {
      std::vector<NamedTensor> drafters;
      std::ranges::copy_if(changed, std::back_inserter(drafters), [&](const NamedTensor& tensor) {
        return tensor.name.starts_with(drafter_folder->prefix);
      });
      if (owner == WeightsOf::kDrafter && drafters.size() < changed.size())
        fail("the drafter's tensors have names that start with {}; update the others as the model's",
             drafter_folder->prefix);
      tensors->replace(std::move(changed));
      drafter_folder->tensors->replace(std::move(drafters));
    } else if (owner == WeightsOf::kDrafter && drafter_folder) {
      drafter_folder->tensors->replace(std::move(changed));
    } else {
      tensors->replace(std::move(changed));
    }
    generator_.reset();
    first_id = next_id;
    drafter.reset();
    own_drafter = nullptr;
    neural.reset();
    if (owner == WeightsOf::kModel || shares_files || !model) load_model(tell_once);
    if (drafter_folder) {
      neural = drafter_folder->load(*model, *tensors, drafter_precision(options, *site.backend));
    } else if (info.drafter.starts_with("self")) {
      options.draft = "self";
      neural = load_draft_model(options, *model, *tensors, notify);
    }
    start_rounds();
  }

  std::exception_ptr take_drafters_failure() const {
    return own_drafter != nullptr ? own_drafter->take_failure() : nullptr;
  }

  EngineOptions options;
  Notify notify;
  Notify tell_once = each_once(notify);
  Site site;
  ModelFolder folder;
  ModelText text;
  std::unique_ptr<Tensors> tensors;
  std::unique_ptr<Model> model;
  std::optional<DrafterFolder> drafter_folder;
  std::unique_ptr<DraftModel> neural;
  TreeShape tree;
  Limits limits;
  std::unique_ptr<Drafter> drafter;
  FunctionDrafter* own_drafter = nullptr;  // the same, if it is the user's
  EngineInfo info;
  std::map<RequestId, Transcript> transcripts;
  RequestId first_id = 0;  // of this generator, which counts from 0
  RequestId next_id = 0;
  Stopwatch clock;
  std::optional<DrafterWatch> watch;

 private:
  void load_model(const Notify& tell) {
    model.reset();
    model = std::make_unique<Model>(*site.backend, folder.config, *tensors, tell,
                                    target_form(options, *site.backend, site.ranks.get()));
  }

  void start_rounds() {
    if (options.draft_function) {
      auto made = std::make_unique<FunctionDrafter>(*model, sizes_of(limits), options.draft_function);
      own_drafter = made.get();
      drafter = std::move(made);
    } else {
      drafter = make_drafter(*model, neural.get(), options.with_lookup, limits);
    }
    generator_ = std::make_unique<Generator>(*model, limits, text.eos_tokens(), drafter.get());
  }

  std::unique_ptr<Generator> generator_;
};

Engine::Engine(const EngineOptions& options) {
  check_options(options);
  if (wants_ranks(options.parallel) && launched().rank > 0)
    fail("only the first rank makes an Engine; call Engine::follow() before");
  parts_ = std::make_unique<Parts>(options, notifier_of(options));
}

bool Engine::follow(const EngineOptions& options) {
  return work_as_follower(options, [](const EngineOptions& quiet) {
    check_options(quiet);
    Parts(quiet, notifier_of(quiet)).generator().follow();
  });
}

Engine::Engine(Engine&&) noexcept = default;
Engine& Engine::operator=(Engine&&) noexcept = default;
Engine::~Engine() = default;

const EngineInfo& Engine::info() const { return parts_->info; }

int Engine::unfinished() const { return static_cast<int>(parts_->transcripts.size()); }

EngineLoad Engine::load() const {
  const Generator& generator = parts_->generator();
  const int blocks = parts_->limits.blocks * generator.replicas();
  const int waiting = generator.total(&Scheduler::waiting);
  return {generator.unfinished() - waiting, waiting, blocks,
          blocks - generator.total(&Scheduler::free_blocks), generator.total(&Scheduler::preemptions)};
}

RequestId Engine::submit(const Request& request) { return start(prepare(request)); }

PreparedRequest Engine::prepare(const Request& request) const {
  check_range("draft_tokens", request.draft_tokens, 0, kMaxNodes - 1);
  Preparation own =
      prepare_request(request, parts_->text, parts_->folder.config.vocabulary, parts_->limits.max_length);
  own.job.tree = request.tree.empty() ? parts_->tree : static_tree(request.tree, parts_->neural.get());
  own.job.max_nodes = request.draft_tokens.value_or(kMaxNodes - 1) + 1;
  if (!request.prediction.empty() && !info().drafter.ends_with("lookup"))
    own.notices.emplace_back("a request's prediction is not used, since lookup is off");
  PreparedRequest prepared;
  prepared.contents_ =
      std::make_shared<const PreparedRequest::Contents>(PreparedRequest::Contents{std::move(own)});
  return prepared;
}

RequestId Engine::start(const PreparedRequest& request, int choice) {
  if (unfinished() == 0 && parts_->take_drafters_failure())
    parts_->notify("the draft function failed in the last round of earlier requests");
  const Preparation& prepared = *request.contents_;
  for (const std::string& notice : prepared.notices) parts_->tell_once(notice);
  Job job = prepared.job;
  job.sampling.seed = prepared.wording.params.seed ? job.sampling.seed + choice : fresh_seed();
  const RequestId id = parts_->generator().add(
      std::move(job), prepared.make_constraint ? prepared.make_constraint() : nullptr);
  parts_->transcripts.try_emplace(id, prepared.job.tokens, parts_->text.tokenizer(), prepared.wording,
                                  prepared.job.sampling.alternatives);
  parts_->next_id = std::max(parts_->next_id, parts_->first_id + id + 1);
  return parts_->first_id + id;
}

std::vector<Token> Engine::tokenize(const decltype(Request::prompt)& prompt, bool add_special_tokens) const {
  const auto* text = std::get_if<std::string>(&prompt);
  return text != nullptr ? parts_->text.tokenize(*text, add_special_tokens) : parts_->text.encode(prompt);
}

std::string Engine::detokenize(const std::vector<Token>& tokens) const {
  parts_->text.check_tokens(tokens, "tokens");
  Detokenizer detokenizer(parts_->text.need_tokenizer(), false);
  std::string text;
  for (const Token token : tokens) text += detokenizer.push(token, true);
  return text + detokenizer.flush();
}

std::string Engine::token_bytes(Token token) const {
  const std::optional<Tokenizer>& tokenizer = parts_->text.tokenizer();
  return tokenizer ? tokenizer->bytes_of(token) : "";
}

void Engine::cancel(RequestId id) {
  if (parts_->transcripts.erase(id - parts_->first_id) > 0) parts_->generator().cancel(id - parts_->first_id);
}

void Engine::update_weights(std::vector<NamedTensor> tensors, WeightsOf owner) {
  if (parts_->site.ranks) fail("weights cannot be updated on several ranks; save them and start again");
  if (unfinished() > 0)
    fail("weights cannot change under {} unfinished requests; finish or cancel them first", unfinished());
  parts_->update_weights(std::move(tensors), owner);
}

std::vector<Update> Engine::step() {
  if (const std::exception_ptr failure = parts_->take_drafters_failure()) std::rethrow_exception(failure);
  const double start = parts_->clock.seconds();
  const StepReport report = parts_->generator().step();
  const double end = parts_->clock.seconds();
  for (const auto& [id, cached] : report.admitted) parts_->transcripts.at(id).note_admission(start, cached);
  for (const ScoredChunk& chunk : report.scored) parts_->transcripts.at(chunk.id).add(chunk);
  std::vector<Update> updates;
  for (const Progress& progress : report.progress) {
    if (parts_->watch) parts_->watch->add(progress);
    updates.push_back(parts_->transcripts.at(progress.id).add(progress, end));
    updates.back().id += parts_->first_id;
    if (updates.back().completion) cancel(updates.back().id);  // after a stop string, the device would go on
  }
  return updates;
}

}  // namespace forerun
