#include "bench/serving.h"

#include <sys/resource.h>

#include <algorithm>
#include <atomic>
#include <latch>
#include <mutex>
#include <thread>

#include "base/fail.h"
#include "base/stopwatch.h"
#include "bench/conversation.h"
#include "bench/openai_client.h"
#include "load/options.h"
#include "runtime/tokenized_request.h"

namespace forerun {
namespace {

constexpr int kMostClients = 10000;
constexpr int kConversationsPerClient = 4;  // with fewer, ramp-up and drain would dominate

Latency percentiles_of(std::vector<double>& samples) {
  if (samples.empty()) return std::nullopt;
  std::ranges::sort(samples);
  Latency::value_type values{};
  for (std::size_t i = 0; i < values.size(); ++i) {
    const double rank = static_cast<double>(samples.size() - 1) * kPercentiles[i] / 100;
    const auto below = static_cast<std::size_t>(rank);
    const double above = samples[std::min(below + 1, samples.size() - 1)];
    values[i] = samples[below] + (rank - static_cast<double>(below)) * (above - samples[below]);
  }
  return values;
}

// Collects the measurements of all clients at one concurrency. Thread-safe.
class ServingTally {
 public:
  ServingTally(int server, int concurrency) : result_{server, concurrency} {}

  void add(const StreamedAnswer& answer) {
    const std::scoped_lock lock(mutex_);
    ++result_.requests;
    result_.prompt_tokens += answer.prompt_tokens;
    result_.output_tokens += answer.output_tokens;
    if (answer.cached_tokens) cached_tokens_ = cached_tokens_.value_or(0) + *answer.cached_tokens;
    const std::vector<double>& times = answer.chunk_times;
    if (times.empty()) return;
    first_token_.push_back(times[0]);
    if (answer.output_tokens > 1)
      per_token_.push_back((answer.end_time - times[0]) / (answer.output_tokens - 1));
    for (std::size_t i = 1; i < times.size(); ++i) chunk_gap_.push_back(times[i] - times[i - 1]);
  }

  void add_failure(const char* cause) {
    const std::scoped_lock lock(mutex_);
    ++result_.requests;
    if (result_.failures++ == 0) result_.first_failure = cause;
  }

  ServingResult finish(double seconds) {
    result_.seconds = seconds;
    if (cached_tokens_ && result_.prompt_tokens > 0)
      result_.cached_share = *cached_tokens_ / result_.prompt_tokens;
    result_.first_token = percentiles_of(first_token_);
    result_.per_token = percentiles_of(per_token_);
    result_.chunk_gap = percentiles_of(chunk_gap_);
    return result_;
  }

 private:
  std::mutex mutex_;
  ServingResult result_;
  std::optional<double> cached_tokens_;
  std::vector<double> first_token_, per_token_, chunk_gap_;
};

void converse(OpenAiClient& client, Conversation conversation, int turns, ServingTally& tally) {
  try {
    for (int turn = 1; turn <= turns; ++turn) {
      const StreamedAnswer answer = client.stream(conversation.path(), conversation.body());
      tally.add(answer);
      if (turn < turns) conversation.next_turn(answer.text);
    }
  } catch (const std::exception& error) {
    tally.add_failure(error.what());
  }
}

// Returns the seconds that the clients took for `count` conversations.
double run_clients(std::vector<OpenAiClient>& clients, const std::vector<Conversation>& openings, int count,
                   int turns, ServingTally& tally) {
  std::atomic<int> next = 0;
  std::latch start(1);  // keeps thread creation out of the timing
  std::vector<std::jthread> threads;
  threads.reserve(clients.size());
  try {
    for (OpenAiClient& client : clients) {
      threads.emplace_back([&, own = &client] {
        start.wait();
        for (int i = next++; i < count; i = next++)
          converse(*own, openings[i % openings.size()], turns, tally);
      });
    }
  } catch (const std::exception& error) {
    next = count;
    start.count_down();
    fail("cannot start {} threads: {}; lower --concurrency", clients.size(), error.what());
  }
  const Stopwatch clock;
  start.count_down();
  threads.clear();
  return clock.seconds();
}

// Raises the limit on open files. Besides its connection, each libcurl client holds up to two socket pairs,
// so a few hundred clients exceed the usual soft limit of 1,024.
void allow_descriptors(int clients) {
  const rlim_t needed = 5 * clients + 32;
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0 || limit.rlim_cur >= needed) return;
  limit.rlim_cur = needed;
  if (setrlimit(RLIMIT_NOFILE, &limit) != 0) {
    fail("--concurrency {} needs {} open files, but the limit is {}; lower it, or raise ulimit -Hn", clients,
         needed, limit.rlim_max);
  }
}

std::vector<Conversation> read_openings(const ServingOptions& options) {
  const Json extra = parse_json(options.extra_body, "--extra-body");
  if (!extra.is_object()) fail("--extra-body is {}, but must be a JSON object", quote(extra));
  for (const char* key : {"model", "messages", "prompt", "stream"}) {
    if (extra.contains(key)) fail("--extra-body has {}, which the benchmark sets itself; leave it out", key);
  }
  std::vector<Conversation> openings;
  read_prompt_lines(options.prompt_file, options.max_prompts,
                    [&](const Json& line) { openings.emplace_back(line, options, extra); });
  return openings;
}

}  // namespace

ServingReport run_serving_bench(const ServingOptions& options) {
  check_sampling(options.sampling);
  int most_clients = 1;
  for (const int clients : options.concurrency) {
    check_range("--concurrency", clients, 1, kMostClients);
    most_clients = std::max(most_clients, clients);
  }
  check_range("--requests", options.conversations, 1, 1 << 30);
  if (const int count = options.conversations.value_or(most_clients); count < most_clients)
    fail("--requests is {}, too few to reach --concurrency {}; give at least that many", count, most_clients);
  check_range("--turns", options.turns, 1, 1 << 20);
  check_range("--max-prompts", options.max_prompts, 1, 1 << 30);
  allow_descriptors(most_clients);
  std::vector<Conversation> openings = read_openings(options);

  ServingReport report{.turns = options.turns};
  for (const std::string& url : options.urls) {
    OpenAiClient client(url, options.api_key);
    report.servers.push_back({client.url(), client.choose_model(options.model)});
  }
  for (const int concurrency : options.concurrency) {
    const int count = options.conversations.value_or(
        std::max(kConversationsPerClient * concurrency, static_cast<int>(openings.size())));
    for (int server = 0; server < std::ssize(report.servers); ++server) {
      const auto& [url, model] = report.servers[server];
      if (options.on_notice)
        options.on_notice(fmt::format("{} conversations with {}, {} at a time", count, url, concurrency));
      for (Conversation& opening : openings) opening.set_model(model);
      std::vector<OpenAiClient> clients;
      clients.reserve(concurrency);
      for (int i = 0; i < concurrency; ++i) clients.emplace_back(options.urls[server], options.api_key);
      ServingTally tally(server, concurrency);
      const double seconds = run_clients(clients, openings, count, options.turns, tally);
      report.results.push_back(tally.finish(seconds));
    }
  }
  return report;
}

}  // namespace forerun
