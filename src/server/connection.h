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

// One client's socket. It keeps reading while it replies, so that it notices a hang-up.
class Connection final : public Channel, public std::enable_shared_from_this<Connection> {
 public:
  Connection(boost::asio::ip::tcp::socket socket, Handler& handler, HttpLimits limits);

  void read();
  // Enforces the time limits, and keeps a silent stream alive.
  void tick();
  // For shutdown: accepts no request after the current one.
  void drain();
  bool is_closed() const override { return state_ == State::kClosed; }

  void send(const Reply& reply) override;
  void open_stream(bool has_events) override;
  void stream(std::string_view piece) override;
  void close_stream() override;
  void cut() override { close(); }
  bool is_congested() const override;
  void when_drained(std::function<void()> action) override { when_drained_ = std::move(action); }
  void on_silence(std::function<void()> action) override { on_silence_ = std::move(action); }
  void on_hang_up(std::function<void()> action) override;

 private:
  enum class State { kReading, kAnswering, kStreaming, kClosing, kClosed };
  using Parser = boost::beast::http::request_parser<boost::beast::http::string_body>;

  void parse();
  void parse_inbox();
  void read_head();
  void take_head();
  void reject(const Reply& reply);
  void refuse(int status, const std::string& why) { reject(handler_.refuse(request_, status, why)); }
  void write_head(const Reply& reply, const std::string& framing);
  void end_answer();
  void flush();
  void close();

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
  bool has_chunks_ = true;
  bool has_body_ = true;
  Stopwatch since_read_;
  Stopwatch since_write_;
};

}  // namespace forerun::server
