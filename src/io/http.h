#pragma once

#include <chrono>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <stop_token>
#include <string>
#include <string_view>
#include <vector>

namespace forerun {

struct HttpReply {
  long status = 0;
  std::map<std::string, std::string> headers;  // names in lower case
  std::string redirect;                        // an absolute URL, or empty
  std::string failure;                         // why the reply is missing or cut short, or empty
  std::string error_body;                      // the start of the body, unless the status is 2xx
  bool timed_out = false;                      // `failure` is set too
  std::string failure_kind;                    // libcurl's fixed words for `failure`, with no address or time

  // Empty if the reply has no such header.
  std::string header(const std::string& name) const;
  // The wait that Retry-After asks for, as seconds or as a date. Nullopt if it is absent or malformed.
  std::optional<std::chrono::seconds> retry_after() const;
};

// Receives the next piece of a 2xx reply's body. If it throws, the transfer ends and send() rethrows.
using HttpSink = std::function<void(const HttpReply&, std::string_view piece)>;

struct HttpRequest {
  std::string url;
  std::vector<std::string> headers;  // "Name: value"
  // For a HEAD, the total time. For a GET or POST, the time for connecting, and for each stall.
  std::chrono::milliseconds timeout{};
  HttpSink sink;                       // if set, the request is a GET, and otherwise a HEAD
  std::string body;                    // if not empty, the request is a POST, which needs a sink
  bool limits_whole_transfer = false;  // makes `timeout` the total time of a GET or POST too
  std::stop_token stop;                // fails the transfer within a second
};

// Keeps connections open between requests. Follows no redirect: the caller decides who sees its headers.
class HttpClient {
 public:
  HttpClient();
  HttpReply send(const HttpRequest& request);

 private:
  std::unique_ptr<void, void (*)(void*)> curl_;
};

// Percent-encodes all but the unreserved characters and those in `keep`.
std::string url_escape(std::string_view text, std::string_view keep = "");

}  // namespace forerun
