#pragma once

#include <chrono>
#include <optional>
#include <stop_token>
#include <string>

#include "io/http.h"
#include "io/link_rules.h"

namespace forerun {

struct LinkLimits {
  std::size_t file_bytes;
  std::chrono::milliseconds link_time = std::chrono::seconds(15);  // with its redirects
  int redirects = 5;
  // For all links of a request together. Those that fail count too.
  std::size_t request_bytes = 256 << 20;
  std::chrono::milliseconds request_time = std::chrono::seconds(60);
  int links = 1024;
};

// Reads the links of one request, one after the other. It sends no credentials or cookies.
class LinkReader {
 public:
  // `rules` must outlive it. A download ends within a second after `stop` is requested.
  LinkReader(const LinkRules& rules, LinkLimits limits, std::stop_token stop = {})
      : rules_(rules), limits_(limits), stop_(std::move(stop)) {}

  // The bytes that a link names. Any other `image` is a file's bytes already, and is returned as it is. The
  // errors read well after a prefix such as "image 2: ".
  std::string file_of(std::string image);

 private:
  using Clock = std::chrono::steady_clock;

  std::string download(LinkRules::WebAddress address);
  // Follows redirects. The reply has `timed_out` set once `deadline` has passed.
  HttpReply get(LinkRules::WebAddress address, Clock::time_point deadline, const HttpSink& sink);
  std::size_t room() const;  // the most bytes of the next file
  [[noreturn]] void refuse_size(std::size_t room) const;

  const LinkRules& rules_;
  LinkLimits limits_;
  std::stop_token stop_;
  std::optional<HttpClient> client_;
  int links_ = 0;
  std::size_t bytes_ = 0;
  Clock::duration waited_{};
};

}  // namespace forerun
