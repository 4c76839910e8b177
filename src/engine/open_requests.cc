#include "engine/open_requests.h"

#include <new>
#include <utility>

#include "runtime/tokenized_request.h"

namespace forerun {

RequestId OpenRequests::add(std::shared_ptr<const Preparation> prepared, int choice) {
  queued_.emplace(next_id_, Queued{std::move(prepared), choice});
  return next_id_++;
}

void OpenRequests::cancel(RequestId id, EngineCore& core) {
  if (queued_.erase(id) > 0) return;
  std::erase(failed_, id);
  running_.erase(id);
  core.cancel(id);
}

void OpenRequests::or_fail(RequestId id, EngineCore& core, const auto& action) {
  try {
    action();
  } catch (const std::bad_alloc&) {
    cancel(id, core);
    failed_.push_back(id);
  }
}

void OpenRequests::feed(EngineCore& core, int most) {
  while (!queued_.empty() && core.unfinished() < most) {
    const auto next = queued_.extract(queued_.begin());
    or_fail(next.key(), core, [&] { start(next.key(), next.mapped(), core); });
  }
}

void OpenRequests::start(RequestId id, const Queued& request, EngineCore& core) {
  const Preparation& prepared = *request.prepared;
  OutputProcessor output({request.prepared, &prepared.tokenized.tokens}, text_.tokenizer(),
                         text_.eos_tokens(), prepared.output_options,
                         prepared.tokenized.sampling.alternatives);
  TokenizedRequest tokenized = prepared.tokenized;
  tokenized.sampling.seed =
      prepared.output_options.params.seed ? tokenized.sampling.seed + request.choice : fresh_seed();
  core.add(id, std::move(tokenized), prepared.make_constraint ? prepared.make_constraint() : nullptr);
  running_.emplace(id, std::move(output));
}

std::vector<Update> OpenRequests::take(const StepReport& report, double start, EngineCore& core) {
  const double end = clock();
  const auto with_output = [&](RequestId id, const auto& action) {
    if (const auto found = running_.find(id); found != running_.end())
      or_fail(id, core, [&] { action(found->second); });
  };
  for (const Admitted& admitted : report.admitted)
    with_output(admitted.id, [&](OutputProcessor& output) { output.note_admission(start, admitted.cached); });
  for (const ScoredChunk& chunk : report.scored)
    with_output(chunk.id, [&](OutputProcessor& output) { output.add(chunk); });
  std::vector<Update> updates;
  for (const Progress& progress : report.progress) {
    with_output(progress.id, [&](OutputProcessor& output) {
      const Update& update = updates.emplace_back(output.add(progress, end));
      if (update.completion) cancel(update.id, core);  // the device does not know of stop strings
    });
  }
  for (const RequestId id : std::exchange(failed_, {})) {
    updates.push_back(
        {.id = id,
         .completion =
             Completion{.finish_reason = FinishReason::kError,
                        .error = "there is not enough free memory for this request; try again, or shorten it",
                        .is_out_of_memory = true}});
  }
  return updates;
}

}  // namespace forerun
