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

// The requests of one start-up. They share a connection, the hub's Retry-After, and the knowledge that the
// hub is down.
class HubClient {
 public:
  enum class Patience {
    kFull,    // nothing runs without the answer
    kUpdate,  // a cached revision can stand in, so a timeout is not retried and only a short wait is taken
    kBrief,   // one try for a question that the caller can do without; all of these share a few seconds
  };

  HubClient(HubSettings settings, Notify notify);

  // Empty if the revision has no such file.
  std::optional<HubFile> look_up(const HubId& id, const std::string& revision, const std::string& name,
                                 Patience patience);

  struct Listing {
    std::string commit;
    std::vector<std::string> files;
  };
  Listing list(const HubId& id, const std::string& revision, Patience patience);

  struct ByteRange {
    std::uint64_t begin, end;
  };
  // Gives `take` each byte of the range once and in order, also across dropped connections.
  void read(const HubId& id, const HubFile& file, ByteRange range, Patience patience,
            const std::function<void(std::string_view piece)>& take);

 private:
  using Clock = std::chrono::steady_clock;

  std::string url_of(const HubId& id, const std::string& revision, const std::string& name) const;
  HttpReply follow(HttpRequest request);
  HttpReply ask(HttpRequest request, Patience patience);
  HttpReply ask_briefly(HttpRequest request);
  void wait_as_told(Patience patience);
  bool prepare_retry(const HttpReply& reply, int tries, Patience patience);
  HubFile describe(const HttpReply& reply, const std::string& revision, const std::string& name) const;
  [[noreturn]] void refuse(const HubId& id, const HttpReply& reply, const std::string& name) const;

  HubSettings settings_;
  Notify notify_;
  HttpClient http_;
  Clock::time_point not_before_;  // from the last Retry-After
  Clock::duration brief_time_left_;
  std::string outage_;  // why no more brief questions are asked, or empty
};

}  // namespace forerun
