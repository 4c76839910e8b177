#pragma once

#include <functional>
#include <map>
#include <memory>

#include "server/api/answer.h"
#include "server/http.h"
#include "server/memory_watch.h"
#include "server/metrics.h"
#include "server/reply_writer.h"
#include "server/runner.h"
#include "server/workers.h"

namespace forerun::server {

// Takes calls from their body to their answer. Its state belongs to the connections' thread: workers read
// and prepare a call, the runner generates, and a ReplyWriter answers.
class RequestHandler {
 public:
  using Reader = std::unique_ptr<Answer> (*)(Json body, const Served& served);
  using Query = std::string (*)(Json body, const Served& served);

  // `max_queue` sequences may wait beside a full batch.
  RequestHandler(HttpServer& server, Engine& engine, const Served& served, int max_queue);

  // Calls share the prefix cache only if they have the same `key`.
  void generate(Reader read, int key, Call call, std::shared_ptr<Channel> channel);
  void query(Query answer, Call call, std::shared_ptr<Channel> channel);
  const Metrics& metrics() const { return metrics_; }

 private:
  struct Exchange;
  using Shared = std::shared_ptr<Exchange>;
  struct Sequence {
    Shared exchange;
    Timing timing;
  };

  Shared open(int& count, Call call, std::shared_ptr<Channel> channel);
  // Runs `work` on a worker, and then `next` here, unless the work throws or the client has gone.
  void hand_off(Workers& workers, const Shared& exchange, std::function<void()> work,
                std::function<void()> next);
  bool has_room(Exchange& exchange, int sequences);  // else it is refused
  void start(const Shared& exchange);
  void deliver(RoundReport report);
  void deliver(Update update);
  void abort_largest();
  void abort(Exchange& exchange, const ApiError& api_error);
  void drop(Exchange& exchange);

  HttpServer& server_;
  const Served& served_;
  int capacity_;
  int preparing_ = 0;
  int queries_ = 0;
  Ticket next_ticket_ = 0;
  std::map<Ticket, Sequence> sequences_;
  Metrics metrics_;
  MemoryWatch memory_;
  Runner runner_;
  // Apart, so that no call waits for another's grammar to compile, and no stream for a prompt to be
  // tokenized.
  Workers workers_{4};
  Workers grammar_workers_{4};
  Workers writers_{4};
};

}  // namespace forerun::server
