#pragma once

#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "io/hub.h"
#include "io/hub_cache.h"
#include "io/hub_client.h"

namespace forerun {

// State that one start-up's repositories share. The settings and client are lazy: local models need neither.
class HubSession {
 public:
  HubSession(Notify tell, OnProgress report) : notify(std::move(tell)), on_progress(std::move(report)) {}

  const HubSettings& settings() { return settings_ ? *settings_ : settings_.emplace(read_hub_settings()); }
  HubClient& client() { return client_ ? *client_ : client_.emplace(settings(), notify); }

  Notify notify;
  Notify notify_once = each_once(notify);
  OnProgress on_progress;  // may be empty
  int uses = 0;            // a counter that orders the repositories by their last use

 private:
  std::optional<HubSettings> settings_;
  std::optional<HubClient> client_;
};

// One revision of one repository: it chooses the commit, and brings that commit's files into the cache.
class HubRepo {
 public:
  // Describes the files that a source needs, so that HubRepo can choose a commit.
  class RequiredFiles {
   public:
    virtual ~RequiredFiles() = default;
    // Describes a needed file that the cache lacks, for an error. Empty if the cached commit is complete.
    virtual std::string first_missing(const std::string& commit) const = 0;
    // The name of one file of a complete commit. Looking it up on the hub reveals any update.
    virtual std::string cached_file(const std::string& commit) const = 0;
    // Asks the hub for the revision's commit. Throws if it does not hold the wanted kind of files.
    virtual std::string ask_for_commit() = 0;
  };

  HubRepo(HubSession& session, HubId id);

  const HubId& id() const { return id_; }
  const HubCache& cache() const { return cache_; }
  const HubSettings& settings() const { return session_.settings(); }

  // The first call chooses the commit. Only drop_update() changes it.
  std::string commit(RequiredFiles& required);
  // Throws if a file is `missing` and offline mode forbids downloading it.
  void require_reachable(const std::string& missing) const;

  // Nullopt if there is no such file. Results are cached.
  std::optional<HubFile> look_up(const std::string& revision, const std::string& name,
                                 std::optional<HubClient::RetryPolicy> policy = {});
  // Returns the files that exist, or none if the hub does not answer promptly.
  std::vector<HubFile> look_up_briefly(const std::vector<std::string>& names);
  const HubClient::Listing& list(const std::string& revision,
                                 std::optional<HubClient::RetryPolicy> policy = {});
  // The names of the commit's files. Nullopt if the hub does not answer promptly, unless this is an update.
  std::optional<std::vector<std::string>> list_briefly();

  // Downloads the files, and links them into the snapshot only once all have arrived and match their digests.
  void fetch(const std::vector<HubFile>& files);
  // Reads a byte range, such as a header. A range has no digest, so its bytes must stay out of the cache.
  void read(const HubFile& file, HubClient::ByteRange range,
            const std::function<void(std::string_view)>& take);

  // Call once all the needed files of the commit are in the cache.
  void note_complete(bool with_weights);

  bool is_updating() const { return !fallback_.empty(); }
  bool is_named_in(const std::string& message) const;
  int last_use() const { return last_use_; }
  void drop_update(const std::string& reason);
  void move_ref();

 private:
  void choose_commit(RequiredFiles& required);
  HubClient::RetryPolicy retry_policy() const;
  void fetch_blob(const HubFile& file);
  void download(const HubFile& file);
  void report(const HubFile& file, std::uint64_t done) const;

  HubSession& session_;
  HubId id_;
  HubCache cache_;
  std::string commit_;
  std::string fallback_;   // during an update: the complete cached commit
  bool is_stale_ = false;  // using the cached commit because the hub or the update failed
  bool has_weights_ = false;
  int last_use_ = 0;
  std::map<std::pair<std::string, std::string>, std::optional<HubFile>> answers_;  // by revision and name
  std::map<std::string, HubClient::Listing> listings_;                             // by commit
};

}  // namespace forerun
