#include <fmt/core.h>

#include <algorithm>
#include <deque>
#include <map>
#include <nlohmann/json.hpp>
#include <set>

#include "cli/run.h"
#include "cli/terminal.h"
#include "engine/answer_json.h"
#include "engine/openai_body.h"
#include "io/json_lines.h"

namespace forerun::cli {
namespace {

Json to_json(const Completion& completion) {
  const Stats& stats = completion.stats;
  Json line{{"text", completion.text},
            {"prompt_token_ids", completion.prompt_token_ids},
            {"token_ids", completion.token_ids},
            {"logprobs", completion.logprobs},
            {"finish_reason", completion.finish_reason == FinishReason::kStop ? "stop" : "length"},
            {"stats", speculation_json(stats)}};
  line["stats"].update({{"cached_tokens", stats.cached_tokens},
                        {"prefill_seconds", stats.prefill_seconds},
                        {"decode_seconds", stats.decode_seconds}});
  for (const std::vector<Logprob>& alternatives : completion.alternatives) {
    Json& list = line["top_logprobs"].emplace_back();
    for (const auto& [token, logprob] : alternatives)
      list.push_back(Json{{"token_id", token}, {"logprob", logprob}});
  }
  if (std::ranges::count(completion.parts, ReplyPart::Kind::kContent, &ReplyPart::kind) <
      std::ssize(completion.parts))
    line["message"] = message_json(completion.parts, [](int index) { return fmt::format("call_{}", index); });
  return line;
}

class BatchRun {
 public:
  explicit BatchRun(const RunOptions& options)
      : lines_(options.input.value_or("-")),
        engine_(options.engine),
        defaults_(options.sampling.over(engine_.info().default_sampling)) {}

  void run() {
    const Stopwatch watch;
    for (read_more(); !answers_.empty(); read_more()) {
      for (const Update& update : engine_.step()) {
        if (update.completion) finish(update.id, *update.completion);
      }
      for (; !answers_.empty() && !answers_.front().json.empty(); answers_.pop_front())
        emit(answers_.front().json);
    }
    fmt::print(stderr,
               "{:.1f} tokens/s, {:.2f} tokens per round, drafter: {} ({} requests answered, {} failed)\n",
               tokens_ / (watch.seconds() - idle_seconds_), tokens_ / std::max(rounds_, 1.0),
               engine_.info().drafter, answered_, failed_);
  }

 private:
  struct Answer {
    int line;
    std::string json;  // empty until it is known
  };

  std::optional<JsonLines::Line> wait_for_line() {
    const Stopwatch watch;
    std::optional<JsonLines::Line> line = lines_.next();
    idle_seconds_ += watch.seconds();
    return line;
  }

  // Keeps enough requests waiting to fill every slot that a round frees. A client may hold its next line
  // until it has an answer, so this waits only when none is owed.
  void read_more() {
    while (engine_.unfinished() < 2 * engine_.info().max_batch) {
      const std::optional<JsonLines::Line> line = answers_.empty() ? wait_for_line() : lines_.next_if_ready();
      if (!line) return;
      Answer& answer = answers_.emplace_back(Answer{line->number});
      try {
        const Json body = parse_json(line->text, "the request");
        running_[engine_.submit(read_openai_body(body, defaults_))] = &answer;
        for (const std::string& field : unknown_fields(body)) {
          if (ignored_.insert(field).second)
            print_notice(
                fmt::format("line {}: the field \"{}\" is unknown, and ignored", answer.line, field));
        }
      } catch (const Error& error) {
        refuse(answer, error.what());
      }
    }
  }

  void finish(RequestId id, const Completion& completion) {
    Answer& answer = *running_.extract(id).mapped();
    if (completion.finish_reason == FinishReason::kError) return refuse(answer, completion.error);
    answer.json = dump_json(to_json(completion)) + '\n';
    tokens_ += static_cast<double>(completion.token_ids.size());
    rounds_ += completion.stats.rounds;
    ++answered_;
  }

  void refuse(Answer& answer, const std::string& why) {
    const Json line{{"error", fmt::format("line {}: {}", answer.line, why)}, {"line", answer.line}};
    answer.json = dump_json(line) + '\n';
    ++failed_;
  }

  JsonLines lines_;
  Engine engine_;
  SamplingParams defaults_;
  std::deque<Answer> answers_;  // not yet written, in the order of the input
  std::map<RequestId, Answer*> running_;
  std::set<std::string> ignored_;
  double idle_seconds_ = 0;
  double tokens_ = 0;
  double rounds_ = 0;
  int answered_ = 0;
  int failed_ = 0;
};

}  // namespace

void run_batch(const RunOptions& options) {
  if (!Engine::follow(options.engine)) BatchRun(options).run();
}

}  // namespace forerun::cli
