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
  queued_.erase(id);
  std::erase(failed_, id);
  if (const auto job = job_of_.extract(id)) {
    running_.erase(job.mapped());
    core.cancel(job.mapped());
  }
}

template <class Action>
void OpenRequests::or_fail(RequestId id, EngineCore& core, const Action& action) {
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
  OutputProcessor output({request.prepared, &prepared.job.tokens}, text_.tokenizer(), text_.eos_tokens(),
                         prepared.output_options, prepared.job.sampling.alternatives);
  TokenizedRequest job = prepared.job;
  job.sampling.seed = prepared.output_options.params.seed ? job.sampling.seed + request.choice : fresh_seed();
  const JobId job_id =
      core.add(std::move(job), prepared.make_constraint ? prepared.make_constraint() : nullptr);
  job_of_[id] = job_id;
  running_.emplace(job_id, Running{id, std::move(output)});
}

std::vector<Update> OpenRequests::take(const StepReport& report, double start, EngineCore& core) {
  const double end = clock();
  const auto with_request = [&](JobId job, const auto& action) {
    if (const auto found = running_.find(job); found != running_.end())
      or_fail(found->second.id, core, [&] { action(found->second); });
  };
  for (const Arrival& arrival : report.admitted)
    with_request(arrival.id, [&](Running& request) { request.output.note_admission(start, arrival.cached); });
  for (const ScoredChunk& chunk : report.scored)
    with_request(chunk.id, [&](Running& request) { request.output.add(chunk); });
  std::vector<Update> updates;
  for (const Progress& progress : report.progress) {
    with_request(progress.id, [&](Running& request) {
      Update& update = updates.emplace_back(request.output.add(progress, end));
      update.id = request.id;
      if (update.completion) cancel(update.id, core);  // after a stop string, the device would go on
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
