#include "server/api/answer.h"

#include <fmt/core.h>

#include <ctime>
#include <utility>

#include "runtime/tokenized_request.h"

namespace forerun::server {
namespace {

void add_stats(Stats& sum, const Stats& own, bool counts_prompt) {
  for (const auto count :
       {&Stats::rounds, &Stats::drafted, &Stats::accepted, &Stats::proposed, &Stats::reasoning_tokens})
    sum.*count += own.*count;
  for (const auto counts : {&Stats::accepted_by_depth, &Stats::drafted_by_depth, &Stats::proposed_by_depth}) {
    (sum.*counts).resize(std::max((sum.*counts).size(), (own.*counts).size()));
    for (std::size_t depth = 0; depth < (own.*counts).size(); ++depth)
      (sum.*counts)[depth] += (own.*counts)[depth];
  }
  if (counts_prompt) sum.cached_tokens += own.cached_tokens;
}

}  // namespace

std::string random_id(std::string_view prefix) {
  return fmt::format("{}{:016x}{:08x}", prefix, fresh_seed(), fresh_seed() >> 32);
}

Answer::Answer(ApiRequest api_request, const ServedModel& served, const char* id_prefix)
    : served_(served),
      id_(random_id(id_prefix)),
      created_(std::time(nullptr)),
      api_request_(std::move(api_request)) {}

void Answer::scope_cache(const std::string& key) {
  // The key itself, and not its place in the list, since --kv-dir outlives the list. Salts are only hashed.
  const std::string scope = fmt::format("{}:{}", key.size(), key);
  for (Request& request : api_request_.requests) request.cache_salt.insert(0, scope);
}

void Answer::prepare(const std::stop_token& stop) {
  for (Request& request : api_request_.requests) {
    const auto labelled = [&](const Error& error) {
      const bool is_one_of_many = request.pooling && api_request_.requests.size() > 1;
      return is_one_of_many ? fmt::format("at index {}: {}", prepared_.size(), error.what()) : error.what();
    };
    try {
      prepared_.push_back(served_.engine.prepare(request, stop));
    } catch (const PromptTooLong& error) {
      throw PromptTooLong(labelled(error));
    } catch (const Error& error) {
      if (!request.pooling) throw;
      throw Error(labelled(error));
    }
    request = {.sampling = std::move(request.sampling)};  // the rest may be large
    usage_.prompt_tokens += std::ssize(prepared_.back().prompt_token_ids());
  }
}

std::string Answer::begin() {
  on_begin();
  return std::exchange(events_, {});
}

std::string Answer::add(int sequence, Update update) {
  trim(update);
  usage_.tokens += std::ssize(update.tokens);
  if (update.completion) {
    ++ended_;
    add_stats(usage_.stats, update.completion->stats, sequence % api_request_.n == 0);
  }
  on_update(sequence, std::move(update));
  return std::exchange(events_, {});
}

std::string Answer::abort(const ApiError& api_error) {
  on_abort(api_error);
  return std::exchange(events_, {});
}

std::string Answer::keep_alive() {
  on_silence();
  return events_.empty() ? ": keep-alive\n\n" : std::exchange(events_, {});
}

void Answer::send(std::string_view data, std::string_view event) {
  if (!api_request_.streams) return;
  if (!event.empty()) events_ += fmt::format("event: {}\n", event);
  events_.append("data: ").append(data).append("\n\n");
}

}  // namespace forerun::server
