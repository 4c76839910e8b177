#include "server/metrics.h"

#include <prometheus/counter.h>
#include <prometheus/gauge.h>
#include <prometheus/histogram.h>
#include <prometheus/registry.h>
#include <prometheus/text_serializer.h>

#include <algorithm>

#include "state/sequences.h"

namespace forerun::server {

struct Metrics::Series {
  using Counter = prometheus::Counter;
  using Gauge = prometheus::Gauge;
  using Histogram = prometheus::Histogram;

  template <class Kind>
  prometheus::Family<Kind>& family(prometheus::detail::Builder<Kind> builder, const char* name,
                                   const char* help) {
    return builder.Name(name)
        .Help(help)
        .Labels({{"engine", "0"}, {"model_name", model_name}})
        .Register(registry);
  }
  prometheus::Family<Counter>& counters(const char* name, const char* help) {
    return family(prometheus::BuildCounter(), name, help);
  }
  Counter& counter(const char* name, const char* help) { return counters(name, help).Add({}); }
  Gauge& gauge(const char* name, const char* help) {
    return family(prometheus::BuildGauge(), name, help).Add({});
  }

  // The buckets end at 1, 2 and 5 times each power of ten, from 10^`first` to 10^`last`.
  Histogram& histogram(const char* name, const char* help, int first = -3, int last = 3) {
    Histogram::BucketBoundaries bounds;
    for (int power = first; power <= last; ++power) {
      for (const char* digit : {"1e", "2e", "5e"}) bounds.push_back(std::stod(digit + std::to_string(power)));
    }
    return family(prometheus::BuildHistogram(), name, help).Add({}, bounds);
  }

  Counter& ended(const char* reason) { return endings.Add({{"finished_reason", reason}}); }

  std::string model_name;
  prometheus::Registry registry{};

  Gauge& running = gauge("vllm:num_requests_running", "Sequences in the batch.");
  Gauge& waiting = gauge("vllm:num_requests_waiting", "Sequences that wait for a place in the batch.");
  Counter& preemptions =
      counter("vllm:num_preemptions_total", "Sequences sent back to wait for lack of memory.");
  Counter& rounds = counter("forerun:rounds_total", "Passes of the model.");
  Counter& prompt_tokens = counter("vllm:prompt_tokens_total", "Prompt tokens, cached ones included.");
  Counter& tokens = counter("vllm:generation_tokens_total", "Generated tokens.");
  prometheus::Family<Counter>& endings = counters("vllm:request_success_total", "Sequences that have ended.");

  Gauge& cache_usage =
      gauge("vllm:kv_cache_usage_perc", "The share of the KV cache that sequences hold, 0 to 1.");
  Gauge& gpu_cache_usage = gauge("vllm:gpu_cache_usage_perc", "The older name of vllm:kv_cache_usage_perc.");
  prometheus::Family<Gauge>& cache_config =
      family(prometheus::BuildGauge(), "vllm:cache_config_info", "The KV cache's size.");
  Counter& cache_queries =
      counter("vllm:prefix_cache_queries_total", "Prompt tokens of the finished sequences.");
  Counter& cache_hits = counter("vllm:prefix_cache_hits_total", "Those of them that the prefix cache had.");

  Counter& drafts = counter("vllm:spec_decode_num_drafts_total", "A sequence's rounds that had drafts.");
  Counter& drafted = counter("vllm:spec_decode_num_draft_tokens_total", "Drafts that were verified.");
  Counter& accepted =
      counter("vllm:spec_decode_num_accepted_tokens_total", "Accepted drafts, without the bonus token.");
  prometheus::Family<Counter>& accepted_at =
      counters("vllm:spec_decode_num_accepted_tokens_per_pos_total", "Accepted drafts, by depth.");

  Histogram& first_token = histogram("vllm:time_to_first_token_seconds", "From arrival to the first token.");
  Histogram& between = histogram("vllm:inter_token_latency_seconds", "Between two rounds of a sequence.");
  Histogram& per_token =
      histogram("vllm:request_time_per_output_token_seconds", "A sequence's decoding time per token.", -4, 1);
  Histogram& latency = histogram("vllm:e2e_request_latency_seconds", "From arrival to the last token.");
  Histogram& queue = histogram("vllm:request_queue_time_seconds", "From arrival to the first round.");
  Histogram& prefill =
      histogram("vllm:request_prefill_time_seconds", "From the first round to the first token.");
  Histogram& decode = histogram("vllm:request_decode_time_seconds", "From the first token to the last.");
  Histogram& inference =
      histogram("vllm:request_inference_time_seconds", "From the first round to the last token.");
  Histogram& prompt_sizes = histogram("vllm:request_prompt_tokens", "A sequence's prompt tokens.", 0, 5);
  Histogram& answer_sizes =
      histogram("vllm:request_generation_tokens", "A sequence's generated tokens.", 0, 5);
};

Metrics::Metrics(const std::string& model_name) : series_(new Series{model_name}) {
  for (const char* reason : {"stop", "length", "abort", "error"}) series_->ended(reason);
  series_->accepted_at.Add({{"position", "0"}});
}

Metrics::~Metrics() = default;

void Metrics::observe(const EngineLoad& load, bool ran_round) {
  Series& all = *series_;
  if (all.rounds.Value() == 0) {
    all.cache_config
        .Add({{"block_size", std::to_string(kBlockTokens)}, {"num_gpu_blocks", std::to_string(load.blocks)}})
        .Set(1);
  }
  all.running.Set(load.running);
  all.waiting.Set(load.waiting);
  all.cache_usage.Set(static_cast<double>(load.used_blocks) / load.blocks);
  all.gpu_cache_usage.Set(all.cache_usage.Value());
  all.preemptions.Increment(load.preemptions - all.preemptions.Value());
  all.rounds.Increment(ran_round ? 1 : 0);
}

void Metrics::observe(const Update& update, Timing& timing) {
  Series& all = *series_;
  const double now = timing.since_arrival.seconds();
  if (timing.first_token) {
    all.between.Observe(now - timing.last_token);
  } else {
    timing.first_token = now;
    all.first_token.Observe(now);
    all.prompt_tokens.Increment(timing.prompt_tokens);
  }
  timing.last_token = now;
  const auto tokens = static_cast<int>(update.tokens.size());
  all.tokens.Increment(tokens);
  all.drafts.Increment(update.drafted > 0 ? 1 : 0);
  all.drafted.Increment(update.drafted);
  all.accepted.Increment(std::max(tokens - 1, 0));
  for (int depth = 0; depth < tokens - 1; ++depth)
    all.accepted_at.Add({{"position", std::to_string(depth)}}).Increment();
  if (update.completion) observe_end(*update.completion, timing);
}

void Metrics::observe_end(const Completion& completion, const Timing& timing) {
  Series& all = *series_;
  const Stats& stats = completion.stats;
  const FinishReason reason = completion.finish_reason;
  const auto tokens = static_cast<double>(completion.token_ids.size());
  all.ended(reason == FinishReason::kStop     ? "stop"
            : reason == FinishReason::kLength ? "length"
                                              : "error")
      .Increment();
  all.cache_queries.Increment(timing.prompt_tokens);
  all.cache_hits.Increment(stats.cached_tokens);
  all.latency.Observe(timing.last_token);
  all.queue.Observe(std::max(timing.first_token.value_or(0) - stats.prefill_seconds, 0.0));
  all.prefill.Observe(stats.prefill_seconds);
  all.decode.Observe(stats.decode_seconds);
  all.inference.Observe(stats.prefill_seconds + stats.decode_seconds);
  if (tokens > 1) all.per_token.Observe(stats.decode_seconds / (tokens - 1));
  all.prompt_sizes.Observe(timing.prompt_tokens);
  all.answer_sizes.Observe(tokens);
}

void Metrics::observe_abort() { series_->ended("abort").Increment(); }

std::string Metrics::text() const {
  return prometheus::TextSerializer().Serialize(series_->registry.Collect());
}

}  // namespace forerun::server
