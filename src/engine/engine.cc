#include "forerun/engine.h"

#include <utility>

#include "base/fail.h"
#include "engine/engine_parts.h"
#include "engine/preparation.h"
#include "load/options.h"
#include "runtime/tokenized_request.h"

namespace forerun {

struct PreparedRequest::Contents : Preparation {
  const void* engine;  // identifies the engine that prepared it
};

const std::vector<Token>& PreparedRequest::prompt_token_ids() const {
  if (!contents_) fail("the PreparedRequest is empty; get one from Engine::prepare()");
  return contents_->tokenized.tokens;
}

Engine::Engine(const EngineOptions& options) {
  check_options(options);
  if (wants_ranks(options.parallel) && launched().rank > 0)
    fail("only the first rank makes an Engine; call Engine::follow() before");
  parts_ = Parts::load(options);
}

bool Engine::follow(const EngineOptions& options) {
  return work_as_follower(options, [](const EngineOptions& quiet) {
    check_options(quiet);
    Parts::load(quiet)->core().follow();
  });
}

Engine::Engine(Engine&&) noexcept = default;
Engine& Engine::operator=(Engine&&) noexcept = default;
Engine::~Engine() = default;

const EngineInfo& Engine::info() const { return parts_->info; }

int Engine::unfinished() const { return parts_->requests.size(); }

EngineLoad Engine::load() const {
  const EngineCore& core = parts_->core();
  const int blocks = parts_->limits.blocks * core.replicas();
  const int waiting = core.total(&Scheduler::waiting);
  return {core.unfinished() - waiting, waiting + parts_->requests.queued(), blocks,
          blocks - core.total(&Scheduler::free_blocks), core.total(&Scheduler::preemptions)};
}

RequestId Engine::submit(const Request& request) { return start(prepare(request)); }

PreparedRequest Engine::prepare(const Request& request, const std::stop_token& stop) const {
  check_range("draft_tokens", request.draft_tokens, 0, kMaxNodes - 1);
  Preparation own = prepare_request(request, parts_->text, parts_->folder.spec.config.vocabulary,
                                    parts_->limits.max_length, stop);
  suppress_tokens(own.tokenized, parts_->text.suppressed_tokens());
  own.tokenized.cache_salt = request.cache_salt;
  own.tokenized.tree = request.tree.empty() ? parts_->tree : static_tree(request.tree, parts_->max_depth);
  own.tokenized.max_nodes = request.draft_tokens.value_or(kMaxNodes - 1) + 1;
  if (!request.prediction.empty() && !info().drafter.ends_with("lookup"))
    own.notices.emplace_back("a request's prediction is not used, since lookup is off");
  PreparedRequest prepared;
  prepared.contents_ = std::make_shared<const PreparedRequest::Contents>(
      PreparedRequest::Contents{std::move(own), parts_.get()});
  return prepared;
}

RequestId Engine::start(const PreparedRequest& request, int choice) {
  if (!request.contents_ || request.contents_->engine != parts_.get())
    fail("the PreparedRequest is empty or another engine's; get one from this engine's prepare()");
  if (unfinished() == 0 && parts_->take_drafter_failure())
    parts_->notify("the draft function failed in the last round of earlier requests");
  for (const std::string& notice : request.contents_->notices) parts_->notify_once(notice);
  parts_->core();  // throws if a weight update has failed
  return parts_->requests.add(request.contents_, choice);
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
  if (unfinished() > 0) parts_->requests.cancel(id, parts_->core());
}

void Engine::update_weights(std::vector<NamedTensor> tensors, WeightsOf owner) {
  if (parts_->device->ranks) fail("weights cannot be updated on several ranks; save them and start again");
  if (unfinished() > 0)
    fail("weights cannot change under {} unfinished requests; finish or cancel them first", unfinished());
  parts_->update_weights(std::move(tensors), owner);
}

void Engine::check_drafter() {
  if (const std::exception_ptr failure = parts_->take_drafter_failure()) std::rethrow_exception(failure);
}

std::vector<Update> Engine::step() {
  check_drafter();
  EngineCore& core = parts_->core();
  OpenRequests& requests = parts_->requests;
  requests.feed(core, 2 * info().max_batch);  // enough to fill every slot that a round frees
  const double start = requests.clock();
  const StepReport report = core.step();
  if (parts_->watch) parts_->watch->add(report.progress);
  return requests.take(report, start, core);
}

}  // namespace forerun
