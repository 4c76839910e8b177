#pragma once

#include <functional>
#include <memory>
#include <set>
#include <thread>

#include "server/api/answer.h"
#include "server/memory_watch.h"
#include "server/metrics.h"
#include "server/reply_writer.h"

namespace forerun::server {

// Takes an HTTP request from its body to its answer: workers parse and prepare it, the engine thread
// generates, and a ReplyWriter replies. The handler's state belongs to the server's thread.
class RequestHandler {
 public:
  using Reader = std::unique_ptr<Answer> (*)(Json body, const ServedModel& served);
  using Query = std::string (*)(Json body, const ServedModel& served);

  // `max_queue` sequences may wait beside a full batch. `downloads` says whether any host is allowed for
  // links.
  RequestHandler(HttpServer& server, EngineLoop& loop, const ServedModel& served, int max_queue,
                 bool downloads);

  // Requests share the prefix cache only if they have the same API `key`.
  void generate(Reader read, const std::string& key, HttpRequest http,
                std::shared_ptr<Connection> connection);
  void query(Query answer, HttpRequest http, std::shared_ptr<Connection> connection);
  const Metrics& metrics() const { return metrics_; }

 private:
  struct OpenRequest;
  using RequestPtr = std::shared_ptr<OpenRequest>;
  struct RoutedUpdate {
    std::weak_ptr<OpenRequest> request;
    int sequence;
    Update update;
  };

  RequestPtr open(int& count, HttpRequest http, std::shared_ptr<Connection> connection);
  // Runs `work` on a worker, then `next` on the server's thread, unless `work` throws or the client hangs up.
  void hand_off(ThreadPool& workers, const RequestPtr& request, std::function<void()> work,
                std::function<void()> next);
  // Like hand_off(), for work on the parsed body. It chooses the workers.
  void hand_off_body(const RequestPtr& request, std::function<void(Json body)> work,
                     std::function<void()> next);
  bool has_room(const RequestPtr& request, int sequences);  // refuses the request if not
  void start(const RequestPtr& request);
  void run_engine(const std::stop_token& stop);  // on engine_thread_
  void deliver(std::vector<RoutedUpdate> round);
  void deliver(const RequestPtr& request, int sequence, Update update);
  void abort_largest();
  void abort(const RequestPtr& request, const ApiError& api_error);
  void drop(const RequestPtr& request);

  HttpServer& server_;
  EngineLoop& loop_;
  const ServedModel& served_;
  int capacity_;
  int preparing_ = 0;
  int queries_ = 0;
  int sequences_ = 0;  // unfinished, in all of running_
  std::set<RequestPtr> running_;
  Metrics metrics_;
  MemoryWatch memory_;
  std::vector<RoutedUpdate> round_;  // belongs to engine_thread_
  std::jthread engine_thread_;
  // Separate pools, so no request waits for another's huge body, images, download or grammar, and no stream
  // for tokenization.
  ThreadPool workers_{4};
  ThreadPool large_body_worker_{1};  // one at a time, since each takes several times its size
  ThreadPool decoding_workers_{4};
  std::optional<ThreadPool> download_workers_;
  ThreadPool grammar_workers_{4};
  ThreadPool writers_{4};
};

}  // namespace forerun::server
