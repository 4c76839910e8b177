#include "server/request_handler.h"

#include <fmt/core.h>

#include <nlohmann/json.hpp>
#include <stop_token>
#include <utility>

#include "io/link_rules.h"
#include "text/chat/content.h"

namespace forerun::server {
namespace {

constexpr int kMaxQueries = 1024;
constexpr std::size_t kLargeBodyBytes = 32 << 20;
constexpr std::size_t kDownloadWorkers = 16;  // they mostly wait

bool has_image(const Json& body, const std::function<bool(std::string_view source)>& matches) {
  const auto images = body.find("images");
  const auto is_match = [&](const Json& image) {
    return image.is_string() && matches(image.get_ref<const std::string&>());
  };
  return (images != body.end() && std::ranges::any_of(*images, is_match)) || any_image_source(body, matches);
}

bool may_have_grammar(const Request& request) {
  const Chat* chat = std::get_if<Chat>(&request.prompt);
  return request.grammar ||
         (chat != nullptr &&
          (chat->requires_tool_call || chat->variables_json.find(R"("strict":true)") != std::string::npos));
}

}  // namespace

struct RequestHandler::OpenRequest {
  HttpRequest http;
  std::shared_ptr<Connection> connection;
  int* count = nullptr;                 // preparing_ or queries_; incremented while a worker has the request
  ThreadPool* image_workers = nullptr;  // set if the body has images
  Stopwatch since_arrival;
  std::stop_source dropped;        // stops when the client hangs up or is refused
  std::unique_ptr<Answer> answer;  // moves into `writer` when generation starts
  std::shared_ptr<ReplyWriter> writer;
  EngineLoop::Handle handle;
  std::vector<Timing> timings;  // by sequence
  int unfinished = 0;
};

RequestHandler::RequestHandler(HttpServer& server, EngineLoop& loop, const ServedModel& served, int max_queue,
                               bool downloads)
    : server_(server),
      loop_(loop),
      served_(served),
      capacity_(loop.engine().info().max_batch + max_queue),
      metrics_(served.names[0]),
      engine_thread_([this](const std::stop_token& stop) { run_engine(stop); }) {
  if (downloads) download_workers_.emplace(kDownloadWorkers);
}

RequestHandler::RequestPtr RequestHandler::open(int& count, HttpRequest http,
                                                std::shared_ptr<Connection> connection) {
  auto request = std::make_shared<OpenRequest>();
  request->count = &count;
  request->http = std::move(http);
  request->connection = std::move(connection);
  request->connection->on_hang_up([this, weak = std::weak_ptr(request)] {
    if (const RequestPtr request = weak.lock()) drop(request);
  });
  return request;
}

void RequestHandler::hand_off(ThreadPool& workers, const RequestPtr& request, std::function<void()> work,
                              std::function<void()> next) {
  ++*request->count;
  boost::asio::post(workers, [this, request, work = std::move(work), next = std::move(next)] {
    std::optional<ApiError> api_error;
    try {
      if (!request->dropped.stop_requested()) work();
    } catch (const std::exception& error) {
      api_error = ApiError::of(error);
    }
    server_.post([this, request, next, api_error] {
      --*request->count;
      try {
        if (!request->dropped.stop_requested()) api_error ? abort(request, *api_error) : next();
      } catch (const std::bad_alloc&) {
        request->connection->close();
      }
    });
  });
}

void RequestHandler::hand_off_body(const RequestPtr& request, std::function<void(Json body)> work,
                                   std::function<void()> next) {
  const auto body = std::make_shared<Json>();
  const auto run = [body, work = std::move(work)] { work(std::move(*body)); };
  const auto parse = [this, request, body, run] {
    *body = parse_body(std::exchange(request->http.body, {}));
    // The walk ends at the first image that must be downloaded.
    has_image(*body, [&](std::string_view source) {
      const bool downloads = download_workers_ && is_web_link(source);
      request->image_workers = downloads ? &*download_workers_ : &decoding_workers_;
      return downloads;
    });
    if (request->image_workers == nullptr) run();
  };
  hand_off(request->http.body.size() > kLargeBodyBytes ? large_body_worker_ : workers_, request, parse,
           [this, request, run, next = std::move(next)] {
             if (request->image_workers == nullptr) return next();
             hand_off(*request->image_workers, request, run, next);
           });
}

bool RequestHandler::has_room(const RequestPtr& request, int sequences) {
  if (sequences_ + preparing_ + sequences <= capacity_) return true;
  const std::string too_many = fmt::format(
      "the request has {} sequences, and the server holds {}; ask for fewer, or raise --max-queue", sequences,
      capacity_);
  const ApiError full(429, "the queue is full; try again soon, or raise --max-queue", "rate_limit_exceeded");
  abort(request, sequences > capacity_ ? ApiError(400, too_many) : full);
  return false;
}

void RequestHandler::query(Query answer, HttpRequest http, std::shared_ptr<Connection> connection) {
  const RequestPtr request = open(queries_, std::move(http), std::move(connection));
  if (queries_ >= kMaxQueries)
    return abort(request,
                 {429, "too many texts wait to be tokenized; try again soon", "rate_limit_exceeded"});
  const auto reply = std::make_shared<Reply>();
  hand_off_body(
      request, [=, this](Json body) { reply->body = answer(std::move(body), served_); },
      [request, reply] { request->connection->send(*reply); });
}

void RequestHandler::generate(Reader read, const std::string& key, HttpRequest http,
                              std::shared_ptr<Connection> connection) {
  const RequestPtr request = open(preparing_, std::move(http), std::move(connection));
  if (!has_room(request, 1)) return;
  const auto read_body = [this, request, read, key](Json body) {
    request->answer = read(std::move(body), served_);
    request->answer->scope_cache(key);
    if (request->image_workers != nullptr || !may_have_grammar(request->answer->api_request().requests[0]))
      request->answer->prepare(request->dropped.get_token());
  };
  hand_off_body(request, read_body, [this, request] {
    if (!request->answer->prepared().empty()) return start(request);
    hand_off(
        grammar_workers_, request, [request] { request->answer->prepare(request->dropped.get_token()); },
        [this, request] { start(request); });
  });
}

void RequestHandler::start(const RequestPtr& request) {
  Answer& answer = *request->answer;
  if (!has_room(request, answer.sequences())) return;
  std::vector<EngineLoop::Sequence> sequences = answer.to_submit();
  for (const auto& [prepared, choice] : sequences)
    request->timings.push_back(
        {request->since_arrival, static_cast<int>(prepared.prompt_token_ids().size())});
  const std::weak_ptr weak = request;
  const auto sink = [this, weak](int sequence, Update update) {
    if (update.completion) update.completion->prompt_token_ids = std::vector<Token>();  // the Answer has them
    round_.push_back({weak, sequence, std::move(update)});
  };
  const auto on_error = [this, weak](const std::exception& error) {
    server_.post([this, weak, api_error = ApiError::of(error)] {
      if (const RequestPtr request = weak.lock(); running_.contains(request)) abort(request, api_error);
    });
  };
  request->handle = loop_.submit(std::move(sequences), sink, on_error);
  request->writer = std::make_shared<ReplyWriter>(server_, writers_, std::move(request->answer),
                                                  request->http, request->connection);
  running_.insert(request);
  request->unfinished = static_cast<int>(request->timings.size());
  sequences_ += request->unfinished;
  request->writer->start([this, weak] {
    if (const RequestPtr request = weak.lock()) drop(request);
  });
}

void RequestHandler::run_engine(const std::stop_token& stop) {
  const auto pump = [this] {
    const bool ran_round = loop_.pump();
    server_.post(
        [this, ran_round, load = loop_.engine().load(), round = std::exchange(round_, {})]() mutable {
          metrics_.observe(load, ran_round);
          deliver(std::move(round));
        });
  };
  try {
    do {
      pump();
      // Collects the round that is still in flight. Otherwise the idle time would be measured as its cost.
      if (loop_.engine().unfinished() == 0) pump();
    } while (loop_.wait_for_work(stop));
  } catch (...) {
    server_.post([failure = std::current_exception()] { std::rethrow_exception(failure); });
  }
}

void RequestHandler::deliver(std::vector<RoutedUpdate> round) {
  std::size_t new_bytes = 0;
  for (auto& [weak, sequence, update] : round) {
    new_bytes += bytes_of(update);
    if (const RequestPtr request = weak.lock(); running_.contains(request))
      deliver(request, sequence, std::move(update));
  }
  if (memory_.is_short(new_bytes)) abort_largest();
}

void RequestHandler::deliver(const RequestPtr& request, int sequence, Update update) {
  metrics_.observe(update, request->timings[sequence]);
  if (update.completion) {
    --sequences_;
    if (--request->unfinished == 0) running_.erase(request);
    if (update.completion->finish_reason == FinishReason::kError)
      return abort(request, ApiError::of(*update.completion));
  }
  try {
    request->writer->add(sequence, std::move(update));
  } catch (const std::bad_alloc& error) {
    abort(request, ApiError::of(error));
  }
}

void RequestHandler::abort_largest() {
  if (running_.empty()) return;
  const RequestPtr largest =
      std::ranges::max(running_, {}, [](const RequestPtr& each) { return each->writer->held_bytes(); });
  if (largest->writer->held_bytes() >= MemoryWatch::kLargeRequestBytes) abort(largest, {503, kOutOfMemory});
}

void RequestHandler::abort(const RequestPtr& request, const ApiError& api_error) {
  drop(request);
  request->writer ? request->writer->abort(api_error)
                  : request->connection->send(api_error.reply_to(request->http));
}

void RequestHandler::drop(const RequestPtr& request) {
  request->dropped.request_stop();
  request->handle.reset();
  for (; request->unfinished > 0; --request->unfinished, --sequences_) metrics_.observe_abort();
  running_.erase(request);
}

}  // namespace forerun::server
