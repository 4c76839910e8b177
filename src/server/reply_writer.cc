#include "server/reply_writer.h"

#include "server/memory_watch.h"

namespace forerun::server {
namespace {

constexpr std::size_t kPieceBytes = 256 << 10;
constexpr std::size_t kMaxUnreadBytes = 64 << 20;

}  // namespace

ReplyWriter::ReplyWriter(HttpServer& server, ThreadPool& workers, std::unique_ptr<Answer> answer,
                         HttpRequest request, std::shared_ptr<Connection> connection)
    : server_(server),
      workers_(workers),
      streams_(answer->api_request().streams),
      keeps_tokens_(answer->keeps_tokens()),
      request_(std::move(request)),
      connection_(std::move(connection)),
      answer_(std::move(answer)) {}

void ReplyWriter::start(std::function<void()> on_failure) {
  on_failure_ = std::move(on_failure);
  waiting_.begins = true;
  if (!streams_) return;
  connection_->open_stream(true);
  connection_->on_silence([weak = weak_from_this()] {
    const std::shared_ptr<ReplyWriter> self = weak.lock();
    if (!self || self->is_busy_) return;
    self->waiting_.keeps_alive = self->is_due_ = true;
    self->write_next();
  });
  is_open_ = is_due_ = true;
  write_next();
}

void ReplyWriter::add(int sequence, Update update) {
  constexpr std::size_t kGatheredUpdates = 64;  // without a stream, a worker need not wake for each
  waiting_bytes_ += bytes_of(update);
  all_bytes_ += bytes_of(update);
  if (waiting_bytes_ > kMaxUnreadBytes && connection_->is_congested()) return connection_->close();
  is_due_ = is_due_ || streams_ || update.completion || waiting_.updates.size() >= kGatheredUpdates;
  waiting_.updates.emplace_back(sequence, std::move(update));
  write_next();
}

void ReplyWriter::abort(const ApiError& api_error) {
  waiting_.api_error = api_error;
  is_due_ = true;
  write_next();
}

void ReplyWriter::write_next() {
  if (is_busy_ || connection_->is_closed() || (!has_more_ && !is_due_)) return;
  if (!has_more_) {
    taken_ = std::exchange(waiting_, {});
    waiting_bytes_ = 0;
    is_due_ = false;
  }
  is_busy_ = true;
  boost::asio::post(workers_, [self = shared_from_this()]() mutable {
    Piece piece;
    try {
      piece = self->make_piece();
    } catch (const std::exception& error) {
      piece = {.failure = ApiError::of(error)};
    }
    HttpServer& server = self->server_;
    server.post([self = std::move(self), piece = std::move(piece)]() mutable {
      try {
        self->send(std::move(piece));
      } catch (const std::bad_alloc&) {
        self->connection_->close();
      }
    });
  });
}

ReplyWriter::Piece ReplyWriter::make_piece() {
  Piece piece;
  std::string& text = piece.text;
  if (std::exchange(taken_.begins, false)) text = answer_->begin();
  if (std::exchange(taken_.keeps_alive, false)) text += answer_->keep_alive();
  for (; !taken_.updates.empty() && text.size() < kPieceBytes; taken_.updates.pop_front())
    text += answer_->add(taken_.updates.front().first, std::move(taken_.updates.front().second));
  piece.has_more = !taken_.updates.empty();
  if (taken_.api_error && !piece.has_more) {
    if (!streams_) return {.failure = taken_.api_error};
    return {.text = text + answer_->abort(*taken_.api_error), .is_last = true};
  }
  if (!answer_->is_complete()) return piece;
  piece.is_last = streams_;
  while (!piece.is_last && text.size() < kPieceBytes) piece.is_last = answer_->write_whole(text);
  piece.has_more = !piece.is_last;
  return piece;
}

void ReplyWriter::send(Piece piece) {
  if (piece.failure) return fail(*piece.failure);
  if (piece.is_last && !is_open_) return connection_->send({.body = std::move(piece.text)});
  if (!piece.text.empty() && !std::exchange(is_open_, true)) connection_->open_stream(false);
  connection_->stream(piece.text);
  if (piece.is_last) return connection_->close_stream();
  has_more_ = piece.has_more;
  const auto go_on = [self = shared_from_this()] {
    self->is_busy_ = false;
    self->write_next();
  };
  connection_->is_congested() ? connection_->when_drained(go_on) : go_on();
}

void ReplyWriter::fail(const ApiError& api_error) {
  on_failure_();
  is_open_ ? connection_->close() : connection_->send(api_error.reply_to(request_));
}

}  // namespace forerun::server
