#include <algorithm>
#include <deque>
#include <utility>

#include "base/fail.h"
#include "cli/batch_entry.h"
#include "cli/log.h"
#include "cli/piped_text.h"
#include "cli/run.h"
#include "cli/terminal.h"
#include "server/memory_watch.h"

namespace forerun::cli {
namespace {

class BatchRun {
 public:
  explicit BatchRun(const RunOptions& options)
      : records_(options.input.value_or("-")),
        loop_(options.engine),
        served_{.engine = loop_.engine(),
                .names = {options.engine.model},
                .checks_names = false,
                .defaults = options.sampling.over(loop_.engine().info().default_sampling),
                .notify = each_once(print_notice)} {}

  void run() {
    if (records_.stays_silent(kSilenceMilliseconds))
      print_notice("waiting for requests on --input; send one JSON object on each line, and then close it");
    const Stopwatch watch;
    for (read_more(); !entries_.empty(); read_more()) {
      step();
      for (; !entries_.empty() && entries_.front().is_done(); entries_.pop_front()) write(entries_.front());
    }
    const EngineInfo& info = loop_.engine().info();
    const std::string drafting =
        fmt::format(", {:.2f} tokens per round, drafter: {}", tokens_ / std::max(rounds_, 1.0), info.drafter);
    write_log(fmt::format("{:.1f} tokens/s{} ({} requests answered, {} failed)\n",
                          tokens_ / (watch.seconds() - idle_seconds_),
                          info.task == Task::kGenerate ? drafting : "", answered_, failed_));
    if (answered_ == 0 && failed_ > 0) fail("no request could be answered; {}", first_error_);
    if (answered_ == 0) fail("--input has no requests; give it one JSON object on each line");
  }

 private:
  std::optional<JsonLines::Record> wait_for_record() {
    const Stopwatch watch;
    std::optional<JsonLines::Record> record = records_.next();
    idle_seconds_ += watch.seconds();
    return record;
  }

  // Keeps enough requests queued to refill every slot that a round frees. A client may hold back its next
  // line until it has an answer, so this blocks on the input only when every line has been answered.
  void read_more() {
    while (loop_.wants_requests()) {
      const auto record = entries_.empty() ? wait_for_record() : records_.next_if_ready();
      if (!record) return;
      BatchEntry& entry = entries_.emplace_back(*record, served_, was_batch_line_);
      was_batch_line_ = entry.is_batch();
      if (!entry.is_done()) entry.submit(loop_, [this](const Update& update) { count(update); });
    }
  }

  void count(const Update& update) {
    new_bytes_ += server::bytes_of(update);
    if (!update.completion) return;
    const Completion& own = *update.completion;
    tokens_ += static_cast<double>((own.pooled.empty() ? own.token_ids : own.prompt_token_ids).size());
    rounds_ += own.stats.rounds;
  }

  void step() {
    loop_.pump();
    if (!memory_.is_short(std::exchange(new_bytes_, 0))) return;
    BatchEntry& largest = *std::ranges::max_element(entries_, {}, &BatchEntry::held_bytes);
    if (largest.held_bytes() >= server::MemoryWatch::kLargeRequestBytes)
      largest.refuse({503, server::kOutOfMemory});
  }

  void write(const BatchEntry& entry) {
    emit(entry.output());
    ++(entry.error().empty() ? answered_ : failed_);
    if (first_error_.empty()) first_error_ = entry.error();
  }

  JsonLines records_;
  EngineLoop loop_;
  const server::ServedModel served_;
  server::MemoryWatch memory_;
  std::deque<BatchEntry> entries_;  // not yet written, in the order of the input
  std::size_t new_bytes_ = 0;       // of this round's updates
  bool was_batch_line_ = false;
  std::string first_error_;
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
