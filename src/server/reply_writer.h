#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <utility>
// Boost 1.74 needs <utility> first.
#include <boost/asio/post.hpp>
#include <boost/asio/thread_pool.hpp>

#include "server/api/answer.h"
#include "server/connection.h"

namespace forerun::server {

using ThreadPool = boost::asio::thread_pool;  // for work that would block the server's thread

// Writes one request's answer to its client. Workers serialize it a piece at a time, so it never blocks the
// server's thread, and only as fast as the client reads, so a large reply is never held whole. All methods
// run on the server's thread.
class ReplyWriter : public std::enable_shared_from_this<ReplyWriter> {
 public:
  // `request` needs no body. It only selects the API whose error format is used.
  ReplyWriter(HttpServer& server, ThreadPool& workers, std::unique_ptr<Answer> answer, HttpRequest request,
              std::shared_ptr<Connection> connection);

  // `on_failure` is called if the answer cannot be written, and its sequences should stop.
  void start(std::function<void()> on_failure);
  void add(int sequence, Update update);
  // Ends the answer with an error, after the updates so far.
  void abort(const ApiError& api_error);
  // The memory that the answer holds now. What a stream has sent does not count.
  std::size_t held_bytes() const { return keeps_tokens_ ? all_bytes_ : waiting_bytes_; }

 private:
  // Output that is queued for serialization.
  struct Work {
    bool begins = false;
    std::deque<std::pair<int, Update>> updates;
    std::optional<ApiError> api_error;
    bool keeps_alive = false;
  };
  struct Piece {
    std::string text;
    bool has_more = false;  // taken_ is not yet fully written
    bool is_last = false;
    std::optional<ApiError> failure;
  };

  void write_next();
  Piece make_piece();  // on a worker
  void send(Piece piece);
  void fail(const ApiError& api_error);

  HttpServer& server_;
  ThreadPool& workers_;
  const bool streams_;
  const bool keeps_tokens_;
  HttpRequest request_;
  std::shared_ptr<Connection> connection_;
  std::function<void()> on_failure_;
  Work waiting_;
  std::size_t waiting_bytes_ = 0;
  std::size_t all_bytes_ = 0;
  bool is_due_ = false;   // `waiting_` should be written
  bool is_busy_ = false;  // a worker is using answer_ and taken_, or the connection is congested
  bool has_more_ = false;
  bool is_open_ = false;
  std::unique_ptr<Answer> answer_;
  Work taken_;
};

}  // namespace forerun::server
