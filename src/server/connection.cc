#include "server/connection.h"

#include <fmt/core.h>

#include <algorithm>
#include <boost/asio/post.hpp>

#include "base/ascii.h"

namespace forerun::server {
namespace {

namespace http = boost::beast::http;
using boost::system::error_code;

constexpr std::size_t kMaxHeadBytes = 64 << 10;
constexpr std::size_t kCongestedBytes = 1 << 20;
constexpr double kKeepAliveSeconds = 5;
// Closing a socket with unread bytes resets it, and the client would lose the reply.
constexpr double kLingerSeconds = 2;

std::string text_of(boost::beast::string_view view) { return {view.data(), view.size()}; }

}  // namespace

Connection::Connection(boost::asio::ip::tcp::socket socket, Handler& handler, HttpLimits limits)
    : socket_(std::move(socket)), handler_(handler), limits_(std::move(limits)) {
  error_code gone;  // the first read will report a closed socket
  std::ignore = socket_.set_option(boost::asio::ip::tcp::no_delay(true), gone);
}

void Connection::read() {
  if (is_reading_ || is_closed() || inbox_.size() > kMaxHeadBytes + received_.size()) return;
  is_reading_ = true;
  socket_.async_read_some(boost::asio::buffer(received_),
                          [this, alive = shared_from_this()](error_code error, std::size_t size) {
                            is_reading_ = false;
                            if (error) return close();
                            if (state_ != State::kClosing) inbox_.append(received_.data(), size);
                            since_read_ = {};
                            parse();
                          });
}

void Connection::parse() {
  try {
    parse_inbox();
  } catch (const std::bad_alloc&) {
    parser_ ? refuse(503, kOutOfMemory) : close();
  }
  read();
}

// A pipelined request is not parsed until the earlier replies have been written.
void Connection::parse_inbox() {
  while (state_ == State::kReading && !inbox_.empty() && (parser_ || !is_writing_)) {
    if (!parser_) {
      parser_.emplace();
      parser_->header_limit(kMaxHeadBytes);
      parser_->body_limit(limits_.body_bytes);
    }
    const bool had_head = parser_->is_header_done();
    error_code error;
    inbox_.erase(0, parser_->put(boost::asio::buffer(inbox_), error));
    if (error == http::error::need_more && inbox_.size() <= kMaxHeadBytes) break;
    if (!had_head) read_head();
    if (error == http::error::body_limit) {
      refuse(413, fmt::format("the body is over {} bytes; shorten it, or raise --max-body-bytes",
                              limits_.body_bytes));
    } else if (error == http::error::header_limit || error == http::error::need_more) {
      refuse(431, fmt::format("the headers are over {} bytes; shorten them", kMaxHeadBytes));
    } else if (error) {
      refuse(400, fmt::format("this is not plain HTTP/1.1: {}", error.message()));
    } else if (!had_head) {
      answer_head();
    } else if (!request_.share->grow_to(parser_->get().body().size())) {
      refuse(429,
             "the open requests' bodies are too large together; try again soon, or raise --max-queue-mib");
    }
    if (parser_ && parser_->is_done()) {
      request_.body = std::move(parser_->get().body());
      parser_.reset();
      state_ = State::kAnswering;
      handler_.handle(std::exchange(request_, {}), shared_from_this());
    }
  }
}

void Connection::read_head() {
  if (!parser_) return;
  const auto& head = parser_->get();
  const std::string target = text_of(head.target());
  has_body_ = head.method() != http::verb::head;
  is_chunked_ = head.version() >= 11;
  request_ = {has_body_ ? text_of(head.method_string()) : "GET", target.substr(0, target.find('?'))};
  request_.share = std::make_shared<BodyShare>(limits_.all_bodies);
  for (const auto& field : head)
    request_.headers[in_lower_case(text_of(field.name_string()))] = text_of(field.value());
  common_headers_ = handler_.common_headers(request_);
  keeps_alive_ = keeps_alive_ && is_chunked_ && head.keep_alive();
}

void Connection::answer_head() {
  if (const std::optional<Reply> reply = handler_.check_head(request_)) return reject(*reply);
  if (!boost::beast::iequals(request_.header("expect"), "100-continue")) return;
  outbox_ += "HTTP/1.1 100 Continue\r\n\r\n";
  flush();
}

void Connection::reject(const Reply& reply) {
  parser_.reset();
  request_.share.reset();
  keeps_alive_ = false;
  state_ = State::kAnswering;
  send(reply);
}

void Connection::write_head(const Reply& reply, const std::string& framing) {
  outbox_ += fmt::format("HTTP/1.1 {} {}\r\nContent-Type: {}\r\n{}{}", reply.status,
                         text_of(http::obsolete_reason(http::int_to_status(reply.status))), reply.type,
                         framing, keeps_alive_ ? "" : "Connection: close\r\n");
  for (const Headers* headers : {&reply.headers, &std::as_const(common_headers_)}) {
    for (const auto& [name, value] : *headers) outbox_ += fmt::format("{}: {}\r\n", name, value);
  }
  outbox_ += "\r\n";
}

void Connection::send(const Reply& reply) {
  if (state_ != State::kAnswering) return;
  write_head(reply, fmt::format("Content-Length: {}\r\n", reply.body.size()));
  if (has_body_) outbox_ += reply.body;
  end_answer();
}

void Connection::open_stream(bool has_events) {
  if (state_ != State::kAnswering) return;
  state_ = State::kStreaming;
  const Reply of_events{.type = "text/event-stream; charset=utf-8",
                        .headers = {{"Cache-Control", "no-cache"}, {"X-Accel-Buffering", "no"}}};
  write_head(has_events ? of_events : Reply{}, is_chunked_ ? "Transfer-Encoding: chunked\r\n" : "");
  flush();
}

void Connection::stream(std::string_view piece) {
  if (state_ != State::kStreaming || piece.empty()) return;
  if (is_chunked_) outbox_ += fmt::format("{:x}\r\n", piece.size());
  outbox_.append(piece).append(is_chunked_ ? "\r\n" : "");
  flush();
}

bool Connection::is_congested() const {
  return !is_closed() && outbox_.size() + sending_.size() - sent_ > kCongestedBytes;
}

void Connection::close_stream() {
  if (state_ != State::kStreaming) return;
  if (is_chunked_) outbox_ += "0\r\n\r\n";
  end_answer();
}

void Connection::end_answer() {
  on_hang_up_ = when_drained_ = on_silence_ = nullptr;
  state_ = keeps_alive_ ? State::kReading : State::kClosing;
  if (!keeps_alive_) inbox_.clear();
  flush();
}

void Connection::flush() {
  if (is_writing_ || is_closed()) return;
  since_write_ = {};
  if (sent_ == sending_.size()) {
    sending_ = std::exchange(outbox_, {});
    sent_ = 0;
  }
  if (sending_.empty()) {
    sending_.shrink_to_fit();
    error_code gone;
    if (state_ == State::kClosing)
      std::ignore = socket_.shutdown(boost::asio::socket_base::shutdown_send, gone);
    return;
  }
  is_writing_ = true;
  socket_.async_write_some(boost::asio::buffer(sending_) + sent_,
                           [this, alive = shared_from_this()](error_code error, std::size_t size) {
                             is_writing_ = false;
                             if (error) return close();
                             sent_ += size;
                             flush();
                             if (when_drained_ && !is_congested()) std::exchange(when_drained_, nullptr)();
                             parse();
                           });
}

void Connection::tick() {
  const double quiet = since_write_.seconds();
  if (is_writing_) {
    if (quiet > limits_.idle_seconds) close();
  } else if (state_ == State::kStreaming) {
    if (on_silence_ && quiet > std::min(kKeepAliveSeconds, limits_.idle_seconds / 3)) on_silence_();
  } else if (state_ == State::kClosing) {
    if (since_read_.seconds() > kLingerSeconds ? quiet > kLingerSeconds : quiet > limits_.idle_seconds)
      close();
  } else if (state_ == State::kReading && std::min(quiet, since_read_.seconds()) > limits_.idle_seconds) {
    if (!parser_) return close();
    refuse(408, fmt::format("the request stalled for {} seconds; send all of it", limits_.idle_seconds));
  }
}

void Connection::drain() {
  keeps_alive_ = false;
  if (state_ != State::kReading || parser_) return;
  is_writing_ ? end_answer() : close();
}

void Connection::close() {
  state_ = State::kClosed;
  when_drained_ = on_silence_ = nullptr;
  outbox_ = {};
  error_code gone;
  std::ignore = socket_.close(gone);
  if (on_hang_up_) boost::asio::post(socket_.get_executor(), std::exchange(on_hang_up_, nullptr));
}

}  // namespace forerun::server
