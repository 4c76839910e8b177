#pragma once

#include <array>
#include <utility>  // Boost 1.74 uses it without including it
// clang-format off
#include <boost/asio/ip/tcp.hpp>
// clang-format on
#include <boost/beast/http/parser.hpp>
#include <boost/beast/http/string_body.hpp>
#include <memory>
#include <optional>
#include <string>

#include "base/stopwatch.h"
#include "server/http.h"

namespace forerun::server {

// One client's socket. It keeps reading while it replies, so that it notices a hang-up. No method blocks, and
// writes do nothing once the client has disconnected.
class Connection : public std::enable_shared_from_this<Connection> {
 public:
  Connection(boost::asio::ip::tcp::socket socket, Handler& handler, HttpLimits limits);

  void read();
  // Enforces the time limits, and keeps a silent stream alive.
  void tick();
  // For shutdown: accepts no request after the current one.
  void drain();

  // A request is answered either by send(), or by a stream.
  void send(const Reply& reply);
  // Begins a stream of server-sent events, or else a JSON reply that is too large to hold at once.
  void open_stream(bool has_events);
  void stream(std::string_view piece);
  void close_stream();
  // Closes the socket at once. During a stream, the client sees that the body is incomplete.
  void close();

  bool is_closed() const { return state_ == State::kClosed; }
  // Whether the client is far behind in reading what was written.
  bool is_congested() const;
  // Calls `action` once, when the current congestion ends.
  void when_drained(std::function<void()> action) { when_drained_ = std::move(action); }
  // Calls `action` whenever a stream has been silent for some seconds.
  void on_silence(std::function<void()> action) { on_silence_ = std::move(action); }
  // Calls `action` if the client disconnects before the reply is complete, never from inside another method.
  void on_hang_up(std::function<void()> action) { on_hang_up_ = std::move(action); }

 private:
  enum class State { kReading, kAnswering, kStreaming, kClosing, kClosed };
  using Parser = boost::beast::http::request_parser<boost::beast::http::string_body>;

  void parse();
  void parse_inbox();
  void read_head();
  void answer_head();
  void reject(const Reply& reply);
  void refuse(int status, const std::string& why) { reject(handler_.refuse(request_, status, why)); }
  void write_head(const Reply& reply, const std::string& framing);
  void end_answer();
  void flush();

  boost::asio::ip::tcp::socket socket_;
  Handler& handler_;
  HttpLimits limits_;
  State state_ = State::kReading;
  std::array<char, 16 << 10> received_;
  std::string inbox_;
  std::optional<Parser> parser_;
  HttpRequest request_;
  Headers common_headers_;
  std::function<void()> on_hang_up_;
  std::function<void()> when_drained_;
  std::function<void()> on_silence_;
  std::string outbox_;
  std::string sending_;
  std::size_t sent_ = 0;
  bool is_reading_ = false;
  bool is_writing_ = false;
  bool keeps_alive_ = true;
  bool is_chunked_ = true;
  bool has_body_ = true;  // false for the reply to a HEAD
  Stopwatch since_read_;
  Stopwatch since_write_;
};

}  // namespace forerun::server
