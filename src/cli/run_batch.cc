#include <algorithm>
#include <deque>
#include <map>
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
        engine_(options.engine),
        served_{.engine = engine_,
                .names = {options.engine.model},
                .checks_names = false,
                .defaults = options.sampling.over(engine_.info().default_sampling),
                .notify = each_once(print_notice)} {}

  void run() {
    if (records_.stays_silent(kSilenceMilliseconds))
      print_notice("waiting for requests on --input; send one JSON object on each line, and then close it");
    const Stopwatch watch;
    for (read_more(); !entries_.empty(); read_more()) {
      step();
      for (; !entries_.empty() && entries_.front().is_done(); entries_.pop_front()) write(entries_.front());
    }
    write_log(fmt::format(
        "{:.1f} tokens/s, {:.2f} tokens per round, drafter: {} ({} requests answered, {} failed)\n",
        tokens_ / (watch.seconds() - idle_seconds_), tokens_ / std::max(rounds_, 1.0), engine_.info().drafter,
        answered_, failed_));
    if (answered_ == 0 && failed_ > 0) fail("no request could be answered; {}", first_error_);
    if (answered_ == 0) fail("--input has no requests; give it one JSON object on each line");
  }

 private:
  struct Sequence {
    BatchEntry* entry;
    int index;
  };

  std::optional<JsonLines::Record> wait_for_record() {
    const Stopwatch watch;
    std::optional<JsonLines::Record> record = records_.next();
    idle_seconds_ += watch.seconds();
    return record;
  }

  // Keeps enough requests waiting to fill every slot that a round frees. A client may hold its next line
  // until it has an answer, so this waits only when none is owed.
  void read_more() {
    while (engine_.unfinished() < 2 * engine_.info().max_batch) {
      const auto record = entries_.empty() ? wait_for_record() : records_.next_if_ready();
      if (!record) return;
      BatchEntry& entry = entries_.emplace_back(*record, served_, was_batch_line_);
      was_batch_line_ = entry.is_batch();
      start(entry);
    }
  }

  void start(BatchEntry& entry) {
    try {
      int index = 0;
      for (const PreparedRequest& request : entry.requests()) {
        for (int choice = 0; choice < entry.choices(); ++choice)
          running_[engine_.start(request, choice)] = {&entry, index++};
      }
    } catch (const std::exception& error) {
      entry.refuse(server::ApiError::of(error));
      cancel(entry);
    }
  }

  void step() {
    std::size_t new_bytes = 0;
    for (Update& update : engine_.step()) {
      new_bytes += server::bytes_of(update);
      deliver(std::move(update));
    }
    if (!memory_.is_short(new_bytes) || running_.empty()) return;
    const auto bytes_of = [](const auto& running) { return running.second.entry->bytes(); };
    BatchEntry& largest = *std::ranges::max_element(running_, {}, bytes_of)->second.entry;
    if (largest.bytes() < server::MemoryWatch::kLargeRequestBytes) return;
    cancel(largest);
    largest.refuse({503, server::kOutOfMemory});
  }

  void deliver(Update update) {
    const auto found = running_.find(update.id);
    if (found == running_.end()) return;  // another of its entry's sequences has failed
    const auto [entry, index] = found->second;
    if (update.completion) {
      running_.erase(found);
      tokens_ += static_cast<double>(update.completion->token_ids.size());
      rounds_ += update.completion->stats.rounds;
    }
    try {
      entry->add(index, std::move(update));
    } catch (const std::bad_alloc& error) {
      entry->refuse(server::ApiError::of(error));
    }
    if (!entry->error().empty()) cancel(*entry);
  }

  void cancel(const BatchEntry& entry) {
    std::erase_if(running_, [&](const auto& running) {
      if (running.second.entry != &entry) return false;
      engine_.cancel(running.first);
      return true;
    });
  }

  void write(const BatchEntry& entry) {
    emit(entry.output());
    ++(entry.error().empty() ? answered_ : failed_);
    if (first_error_.empty()) first_error_ = entry.error();
  }

  JsonLines records_;
  Engine engine_;
  const server::Served served_;
  server::MemoryWatch memory_;
  std::deque<BatchEntry> entries_;  // not yet written, in the order of the input
  std::map<RequestId, Sequence> running_;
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
