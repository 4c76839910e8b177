#include "forerun/engine.h"

#include <utility>

#include "base/fail.h"
#include "engine/engine_parts.h"
#include "engine/jobs.h"
#include "engine/options.h"
#include "engine/preparation.h"

namespace forerun {

struct PreparedRequest::Contents : Preparation {};

const std::vector<Token>& PreparedRequest::prompt_token_ids() const { return contents_->job.tokens; }

Engine::Engine(const EngineOptions& options) {
  check_options(options);
  if (wants_ranks(options.parallel) && launched().rank > 0)
    fail("only the first rank makes an Engine; call Engine::follow() before");
  parts_ = Parts::load(options);
}

bool Engine::follow(const EngineOptions& options) {
  return work_as_follower(options, [](const EngineOptions& quiet) {
    check_options(quiet);
    Parts::load(quiet)->generator().follow();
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

PreparedRequest Engine::prepare(const Request& request, const std::stop_token& stop) const {
  check_range("draft_tokens", request.draft_tokens, 0, kMaxNodes - 1);
  Preparation own = prepare_request(request, parts_->text, parts_->folder.config.vocabulary,
                                    parts_->limits.max_length, stop);
  own.job.tree = request.tree.empty() ? parts_->tree : static_tree(request.tree, parts_->deepest);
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
  parts_->transcripts.try_emplace(
      id, std::shared_ptr<const std::vector<Token>>(request.contents_, &prepared.job.tokens),
      parts_->text.tokenizer(), parts_->text.eos_tokens(), prepared.wording,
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

void Engine::check_drafter() {
  if (const std::exception_ptr failure = parts_->take_drafters_failure()) std::rethrow_exception(failure);
}

std::vector<Update> Engine::step() {
  check_drafter();
  const double start = parts_->clock.seconds();
  const StepReport report = parts_->generator().step();
  const double end = parts_->clock.seconds();
  for (const auto& [id, cached] : report.admitted) parts_->transcripts.at(id).note_admission(start, cached);
  for (const ScoredChunk& chunk : report.scored) parts_->transcripts.at(chunk.id).add(chunk);
  if (parts_->watch) parts_->watch->add(report.progress);
  std::vector<Update> updates;
  for (const Progress& progress : report.progress) {
    updates.push_back(parts_->transcripts.at(progress.id).add(progress, end));
    updates.back().id += parts_->first_id;
    if (updates.back().completion) cancel(updates.back().id);  // after a stop string, the device would go on
  }
  return updates;
}

}  // namespace forerun
