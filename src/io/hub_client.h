#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "io/http.h"
#include "io/hub_cache.h"
#include "io/hub_names.h"
#include "io/hub_settings.h"

namespace forerun {

// Speaks to the hub about one repository.
class HubClient {
 public:
  // kBrief is one short try, for a question that the caller can do without.
  enum class Patience { kFull, kBrief };

  HubClient(HubSettings settings, HubId id);

  // Empty if the revision has no such file.
  std::optional<HubFile> look_up(const std::string& revision, const std::string& name,
                                 Patience patience = Patience::kFull);

  struct Listing {
    std::string commit;
    std::vector<std::string> files;
  };
  Listing list(const std::string& revision);

  // Fills `blob` from where it ends, up to the file's size. `report` takes the bytes that it holds.
  void download(const HubFile& file, const PartialBlob& blob,
                const std::function<void(std::uint64_t)>& report);

 private:
  std::string url_of(const std::string& revision, const std::string& name) const;
  HttpReply follow(HttpRequest request);
  HubFile describe(const HttpReply& reply, const std::string& revision, const std::string& name) const;
  [[noreturn]] void refuse(const HttpReply& reply, const std::string& name) const;

  HubSettings settings_;
  HubId id_;
  HttpClient http_;
};

}  // namespace forerun
