#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "base/notices.h"
#include "io/http.h"
#include "io/hub_names.h"
#include "io/hub_settings.h"

namespace forerun {

// Sends the hub requests of one start-up. They share a connection, the hub's last Retry-After, and whether
// the hub was found to be down.
class HubClient {
 public:
  enum class RetryPolicy {
    kFull,    // the start-up cannot go on without the reply
    kUpdate,  // a cached revision is the fallback, so timeouts are not retried and waits are short
    kBrief,   // one try for an optional request; all such requests share a few seconds
  };

  HubClient(HubSettings settings, Notify notify);

  // Empty if the revision has no such file.
  std::optional<HubFile> look_up(const HubId& id, const std::string& revision, const std::string& name,
                                 RetryPolicy policy);

  struct Listing {
    std::string commit;
    std::vector<std::string> files;
  };
  Listing list(const HubId& id, const std::string& revision, RetryPolicy policy);

  struct ByteRange {
    std::uint64_t begin, end;
  };
  // Passes each byte of the range to `take` once and in order, resuming after dropped connections.
  void read(const HubId& id, const HubFile& file, ByteRange range, RetryPolicy policy,
            const std::function<void(std::string_view piece)>& take);

 private:
  using Clock = std::chrono::steady_clock;

  std::string url_of(const HubId& id, const std::string& revision, const std::string& name) const;
  HttpReply follow(HttpRequest request);
  HttpReply ask(HttpRequest request, RetryPolicy policy);
  HttpReply ask_briefly(HttpRequest request);
  void wait_for_retry_after(RetryPolicy policy);
  bool prepare_retry(const HttpReply& reply, int tries, RetryPolicy policy);
  HubFile describe(const HttpReply& reply, const std::string& revision, const std::string& name) const;
  [[noreturn]] void refuse(const HubId& id, const HttpReply& reply, const std::string& name) const;

  HubSettings settings_;
  Notify notify_;
  HttpClient http_;
  Clock::time_point not_before_;  // from the last Retry-After
  Clock::duration brief_time_left_;
  std::string outage_;  // why kBrief requests are no longer sent, or empty
};

}  // namespace forerun
