#pragma once

#include <atomic>
#include <condition_variable>
#include <exception>
#include <functional>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <thread>
#include <vector>

#include "forerun/engine.h"

namespace forerun {

// The request loop of every front end: it feeds an Engine and routes each update to its submitter. It is
// thread-safe and owns no thread. The server pumps it on a dedicated thread. The command and Python pump on
// the caller's, where a Python drafter's exceptions and Ctrl-C belong.
class EngineLoop {
 public:
  enum class Policy {
    kFirstComeFirstServed,
    kFairShare,  // alternates between submissions, so a long batch does not hold up a short one
  };
  using Sequence = std::pair<PreparedRequest, int>;     // a request and the index of one of its choices
  using Sink = std::function<void(int index, Update)>;  // `index` counts the submission's sequences
  using ErrorSink = std::function<void(const std::exception&)>;
  // Dropping it cancels the submission's unfinished requests, before the next round.
  using Handle = std::shared_ptr<void>;

  // Embedding and reranking always share fairly, since a query often arrives behind thousands of documents.
  explicit EngineLoop(const EngineOptions& options, Policy policy = Policy::kFirstComeFirstServed)
      : engine_(options), policy_(engine_.info().task == Task::kGenerate ? policy : Policy::kFairShare) {}

  const Engine& engine() const { return engine_; }

  // Sequence `i` of the result is choice `i % choices` of request `i / choices`.
  static std::vector<Sequence> choices_of(std::span<const PreparedRequest> requests, int choices);
  // Both sinks run inside pump(), on its thread. If a sequence cannot start or `sink` throws, the submission
  // is cancelled and `on_error` is called from the catch block. Without `on_error`, pump() throws.
  [[nodiscard]] Handle submit(std::vector<Sequence> sequences, Sink sink, ErrorSink on_error = {});
  // Starts what fits, steps the engine and calls the sinks. Returns whether that ran a round. If another
  // thread is pumping, this only waits for it, at most 100 ms, so that the caller can check for signals.
  bool pump();
  // Blocks until pump() has work: a submission, or more writes to the disk. Returns false once `stop` is
  // requested.
  bool wait_for_work(const std::stop_token& stop);

  // The submitted sequences that have neither finished nor been cancelled.
  int unfinished() const;
  // Whether more sequences are needed to refill every slot that a round may free.
  bool wants_requests() const { return unfinished() < backlog(); }
  void update_weights(std::vector<NamedTensor> tensors, WeightsOf owner);

 private:
  struct Submission {
    std::weak_ptr<void> handle;
    std::vector<Sequence> sequences;
    Sink sink;
    ErrorSink on_error;
    std::vector<RequestId> started;
    std::atomic<int> finished = 0;
    std::atomic<bool> has_failed = false;

    bool is_cancelled() const { return has_failed || handle.expired(); }
    int unfinished() const { return is_cancelled() ? 0 : static_cast<int>(sequences.size()) - finished; }
    bool has_unstarted() const { return started.size() < sequences.size() && !is_cancelled(); }
    std::size_t in_engine() const { return started.size() - finished; }
    void fail_on_error(const auto& action);
  };
  struct Route {
    Submission* submission;
    int index;
  };
  class EngineAccess;

  int backlog() const { return 2 * engine_.info().max_batch; }
  std::unique_lock<std::mutex> lock_unless_reentered();
  void remove_ended();
  void start_waiting();
  void deliver(Update update);

  // Only the thread that holds EngineAccess may use these two members, or change or remove a submission.
  Engine engine_;
  std::map<RequestId, Route> routes_;

  const Policy policy_;
  std::atomic<bool> is_saving_ = false;  // as of the last pump()
  mutable std::mutex mutex_;             // never held during a callback, which may take Python's GIL
  std::condition_variable_any changed_;
  std::thread::id engine_user_;
  std::list<Submission> submissions_;  // oldest first
};

}  // namespace forerun
