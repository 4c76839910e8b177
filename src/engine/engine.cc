#include "forerun/engine.h"

#include <utility>

#include "base/fail.h"
#include "engine/generator.h"
#include "engine/pooler.h"
#include "load/sources.h"

namespace forerun {
namespace {

std::unique_ptr<EngineParts> load_parts(const EngineOptions& options) {
  Sources sources(options);
  // The device is reused if loading is retried with a cached revision.
  const auto device = std::make_shared<DeviceContext>(
      open_device(options, [&] { return sources.spec(); }, notifier_of(options)));
  std::unique_ptr<EngineParts> parts;
  sources.load(*device, [&](const EngineOptions& local) {
    if (std::optional<PoolingSpec> spec = read_pooling_spec(local, notifier_of(local))) {
      parts = std::make_unique<Pooler>(local, *std::move(spec), device);
    } else {
      parts = std::make_unique<Generator>(local, device);
    }
  });
  parts->require_same_on_all_ranks();
  return parts;
}

void check_task(const Request& request, Task own) {
  const Task asked = !request.pooling         ? Task::kGenerate
                     : request.pooling->query ? Task::kRerank
                                              : Task::kEmbed;
  if (asked == own) return;
  fail("this model {}, but the request needs one that {}; {}", describe(own), describe(asked),
       own == Task::kEmbed    ? "use /v1/embeddings or LLM.embed"
       : own == Task::kRerank ? "use /v1/rerank or LLM.rerank"
       : asked == Task::kRerank
           ? "load one, or if this is a reranker such as Qwen3-Reranker, add --task rerank"
           : "load one, or if this is an embedding model, add --task embed");
}

}  // namespace

struct PreparedRequest::Contents {
  EngineParts::Prepared prepared;
  const void* engine;  // identifies the engine that prepared it
};

const std::vector<Token>& PreparedRequest::prompt_token_ids() const {
  if (!contents_) fail("the PreparedRequest is empty; get one from Engine::prepare()");
  const auto* input = std::get_if<std::shared_ptr<const PoolingInput>>(&contents_->prepared);
  return input != nullptr
             ? (*input)->tokens
             : std::get<std::shared_ptr<const Preparation>>(contents_->prepared)->tokenized.tokens;
}

Engine::Engine(const EngineOptions& options) {
  check_options(options);
  if (wants_ranks(options.parallel) && launched().rank > 0)
    fail("only the first rank makes an Engine; call Engine::follow() before");
  parts_ = load_parts(options);
}

bool Engine::follow(const EngineOptions& options) {
  return work_as_follower(options, [](const EngineOptions& quiet) {
    check_options(quiet);
    load_parts(quiet)->follow();
  });
}

Engine::Engine(Engine&&) noexcept = default;
Engine& Engine::operator=(Engine&&) noexcept = default;
Engine::~Engine() = default;

const EngineInfo& Engine::info() const { return parts_->info(); }

int Engine::unfinished() const { return parts_->unfinished(); }

EngineLoad Engine::load() const { return parts_->load(); }

RequestId Engine::submit(const Request& request) { return start(prepare(request)); }

PreparedRequest Engine::prepare(const Request& request, const std::stop_token& stop) const {
  check_task(request, info().task);
  PreparedRequest prepared;
  prepared.contents_ = std::make_shared<const PreparedRequest::Contents>(
      PreparedRequest::Contents{parts_->prepare(request, stop), parts_.get()});
  return prepared;
}

RequestId Engine::start(const PreparedRequest& request, int choice) {
  if (!request.contents_ || request.contents_->engine != parts_.get())
    fail("the PreparedRequest is empty or another engine's; get one from this engine's prepare()");
  return parts_->start(request.contents_->prepared, choice);
}

std::vector<Token> Engine::tokenize(const decltype(Request::prompt)& prompt, bool add_special_tokens) const {
  const auto* text = std::get_if<std::string>(&prompt);
  return text != nullptr ? parts_->text().tokenize(*text, add_special_tokens) : parts_->text().encode(prompt);
}

std::string Engine::detokenize(const std::vector<Token>& tokens) const {
  parts_->text().check_tokens(tokens, "tokens");
  Detokenizer detokenizer(parts_->text().need_tokenizer(), false);
  std::string text;
  for (const Token token : tokens) text += detokenizer.push(token, true);
  return text + detokenizer.flush();
}

std::string Engine::token_bytes(Token token) const {
  const std::optional<Tokenizer>& tokenizer = parts_->text().tokenizer();
  return tokenizer ? tokenizer->bytes_of(token) : "";
}

void Engine::cancel(RequestId id) { parts_->cancel(id); }

void Engine::update_weights(std::vector<NamedTensor> tensors, WeightsOf owner) {
  if (unfinished() > 0)
    fail("weights cannot change under {} unfinished requests; finish or cancel them first", unfinished());
  parts_->update_weights(std::move(tensors), owner);
}

void Engine::check_drafter() { parts_->check_drafter(); }

std::vector<Update> Engine::step() { return parts_->step(); }

}  // namespace forerun
