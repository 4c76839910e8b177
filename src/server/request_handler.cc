#include "server/request_handler.h"

#include <fmt/core.h>

#include <nlohmann/json.hpp>
#include <stop_token>
#include <utility>

namespace forerun::server {
namespace {

constexpr int kMostQueries = 1024;

bool may_have_grammar(const Request& request) {
  const Chat* chat = std::get_if<Chat>(&request.prompt);
  return request.grammar ||
         (chat != nullptr &&
          (chat->requires_tool_call || chat->variables_json.find(R"("strict":true)") != std::string::npos));
}

}  // namespace

struct RequestHandler::Exchange {
  Call call;
  std::shared_ptr<Channel> channel;
  int* count = nullptr;  // of its kind with the workers
  Stopwatch since_arrival;
  std::unique_ptr<Answer> answer;       // until it runs
  std::shared_ptr<ReplyWriter> writer;  // from then on, with these two
  Ticket first_ticket = 0;
  int sequences = 0;
  std::stop_source dropped;  // requested when the client has gone, or has been refused
};

RequestHandler::RequestHandler(HttpServer& server, Engine& engine, const Served& served, int max_queue)
    : server_(server),
      served_(served),
      capacity_(engine.info().max_batch + max_queue),
      metrics_(served.names[0]),
      runner_(engine, [this](RoundReport report) {
        server_.post([this, report = std::move(report)]() mutable { deliver(std::move(report)); });
      }) {}

RequestHandler::Shared RequestHandler::open(int& count, Call call, std::shared_ptr<Channel> channel) {
  auto exchange = std::make_shared<Exchange>();
  exchange->count = &count;
  exchange->call = std::move(call);
  exchange->channel = std::move(channel);
  exchange->channel->on_hang_up([this, weak = std::weak_ptr(exchange)] {
    if (const Shared exchange = weak.lock()) drop(*exchange);
  });
  return exchange;
}

void RequestHandler::hand_off(Workers& workers, const Shared& exchange, std::function<void()> work,
                              std::function<void()> next) {
  ++*exchange->count;
  workers.run([this, exchange, work = std::move(work), next = std::move(next)] {
    std::optional<ApiError> api_error;
    try {
      if (!exchange->dropped.stop_requested()) work();
    } catch (const std::exception& error) {
      api_error = ApiError::of(error);
    }
    server_.post([this, exchange, next, api_error] {
      --*exchange->count;
      try {
        if (!exchange->dropped.stop_requested()) api_error ? abort(*exchange, *api_error) : next();
      } catch (const std::bad_alloc&) {
        exchange->channel->cut();
      }
    });
  });
}

bool RequestHandler::has_room(Exchange& exchange, int sequences) {
  if (std::ssize(sequences_) + preparing_ + sequences <= capacity_) return true;
  if (sequences > capacity_) {
    abort(exchange,
          {400,
           fmt::format(
               "the request has {} sequences, and the server holds {}; ask for fewer, or raise --max-queue",
               sequences, capacity_)});
  } else {
    abort(exchange, {429, "the queue is full; try again soon, or raise --max-queue", "rate_limit_exceeded"});
  }
  return false;
}

void RequestHandler::query(Query answer, Call call, std::shared_ptr<Channel> channel) {
  const Shared exchange = open(queries_, std::move(call), std::move(channel));
  if (queries_ >= kMostQueries)
    return abort(*exchange,
                 {429, "too many texts wait to be tokenized; try again soon", "rate_limit_exceeded"});
  const auto reply = std::make_shared<Reply>();
  hand_off(
      workers_, exchange,
      [=, this] { reply->body = answer(parse_body(std::exchange(exchange->call.body, {})), served_); },
      [exchange, reply] { exchange->channel->send(*reply); });
}

void RequestHandler::generate(Reader read, int key, Call call, std::shared_ptr<Channel> channel) {
  const Shared exchange = open(preparing_, std::move(call), std::move(channel));
  if (!has_room(*exchange, 1)) return;
  const auto read_body = [this, exchange, read, key] {
    exchange->answer = read(parse_body(std::exchange(exchange->call.body, {})), served_);
    exchange->answer->scope_cache(key);
    if (!may_have_grammar(exchange->answer->api_request().requests[0]))
      exchange->answer->prepare(exchange->dropped.get_token());
  };
  hand_off(workers_, exchange, read_body, [this, exchange] {
    if (!exchange->answer->prepared().empty()) return start(exchange);
    hand_off(
        grammar_workers_, exchange, [exchange] { exchange->answer->prepare(exchange->dropped.get_token()); },
        [this, exchange] { start(exchange); });
  });
}

void RequestHandler::start(const Shared& exchange) {
  Answer& answer = *exchange->answer;
  if (!has_room(*exchange, answer.sequences())) return;
  exchange->first_ticket = next_ticket_;
  exchange->sequences = answer.sequences();
  for (const PreparedRequest& prepared : answer.prepared()) {
    runner_.start(next_ticket_, prepared, answer.api_request().n);
    const Timing timing{exchange->since_arrival, static_cast<int>(prepared.prompt_token_ids().size())};
    for (int choice = 0; choice < answer.api_request().n; ++choice)
      sequences_[next_ticket_++] = {exchange, timing};
  }
  exchange->writer = std::make_shared<ReplyWriter>(server_, writers_, std::move(exchange->answer),
                                                   exchange->call, exchange->channel);
  exchange->writer->start([this, weak = std::weak_ptr(exchange)] {
    if (const Shared exchange = weak.lock()) drop(*exchange);
  });
}

void RequestHandler::deliver(RoundReport report) {
  if (report.failure) std::rethrow_exception(report.failure);
  metrics_.observe(report);
  std::size_t new_bytes = 0;
  for (Update& update : report.updates) {
    new_bytes += bytes_of(update);
    deliver(std::move(update));
  }
  if (memory_.is_short(new_bytes)) abort_largest();
}

void RequestHandler::deliver(Update update) {
  const auto found = sequences_.find(update.id);
  if (found == sequences_.end()) return;
  const Shared exchange = found->second.exchange;
  metrics_.observe(update, found->second.timing);
  if (update.completion) sequences_.erase(found);
  if (update.completion && update.completion->finish_reason == FinishReason::kError)
    return abort(*exchange, ApiError::of(*update.completion));
  const auto sequence = static_cast<int>(update.id - exchange->first_ticket);
  try {
    exchange->writer->add(sequence, std::move(update));
  } catch (const std::bad_alloc& error) {
    abort(*exchange, ApiError::of(error));
  }
}

void RequestHandler::abort_largest() {
  const auto largest = std::ranges::max_element(
      sequences_, {}, [](const auto& sequence) { return sequence.second.exchange->writer->held_bytes(); });
  if (largest == sequences_.end()) return;
  const Shared exchange = largest->second.exchange;
  if (exchange->writer->held_bytes() >= MemoryWatch::kLargeRequestBytes)
    abort(*exchange, {503, kOutOfMemory});
}

void RequestHandler::abort(Exchange& exchange, const ApiError& api_error) {
  drop(exchange);
  exchange.writer ? exchange.writer->abort(api_error)
                  : exchange.channel->send(api_error.reply_to(exchange.call));
}

void RequestHandler::drop(Exchange& exchange) {
  exchange.dropped.request_stop();
  for (Ticket ticket = exchange.first_ticket; ticket < exchange.first_ticket + exchange.sequences; ++ticket) {
    if (sequences_.erase(ticket) == 0) continue;
    runner_.cancel(ticket);
    metrics_.observe_abort();
  }
}

}  // namespace forerun::server
