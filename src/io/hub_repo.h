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

// What the repositories of one start-up share. Local models need neither the settings nor the client.
class HubSession {
 public:
  HubSession(Notify tell, OnProgress report) : notify(std::move(tell)), on_progress(std::move(report)) {}

  const HubSettings& settings() { return settings_ ? *settings_ : settings_.emplace(read_hub_settings()); }
  HubClient& client() { return client_ ? *client_ : client_.emplace(settings(), notify); }

  Notify notify;
  Notify notify_once = each_once(notify);
  OnProgress on_progress;  // may be empty
  int uses = 0;

 private:
  std::optional<HubSettings> settings_;
  std::optional<HubClient> client_;
};

// One revision of one repository: it chooses the commit, and brings that commit's files into the cache.
class HubRepo {
 public:
  // What choosing a commit must know about the files that are wanted.
  class Wanted {
   public:
    virtual ~Wanted() = default;
    // A file that the cache lacks, in words for an error. Empty if the commit is complete there.
    virtual std::string first_missing(const std::string& commit) const = 0;
    // A file of a complete commit.
    virtual std::string cached_file(const std::string& commit) const = 0;
    // Asks the hub for the revision's commit. Refuses one that is not of the wanted kind.
    virtual std::string ask_for_commit() = 0;
  };

  HubRepo(HubSession& session, HubId id);

  const HubId& id() const { return id_; }
  const HubCache& cache() const { return cache_; }
  const HubSettings& settings() const { return session_.settings(); }

  // The first call chooses it. Only drop_update() changes it.
  std::string commit(Wanted& wanted);
  // Offline, refuses a commit that is not complete.
  void require_reachable(const std::string& missing) const;

  // Empty if there is no such file. No question is asked twice.
  std::optional<HubFile> look_up(const std::string& revision, const std::string& name);
  // Those of the files that exist. Nothing if the hub does not say so at once.
  std::vector<HubFile> look_up_briefly(const std::vector<std::string>& names);
  const HubClient::Listing& list(const std::string& revision);

  // Links none until all have arrived and match their digests.
  void fetch(const std::vector<HubFile>& files);
  // For a header. No digest covers a part of a file, so these bytes must stay out of the cache.
  void read(const HubFile& file, HubClient::ByteRange range,
            const std::function<void(std::string_view)>& take);

  // Call when all that is wanted of the commit is in the cache.
  void note_complete(bool with_weights);

  bool is_updating() const { return !fallback_.empty(); }
  bool is_named_in(const std::string& message) const;
  int last_use() const { return last_use_; }
  void drop_update(const std::string& reason);
  void move_ref();

 private:
  void choose_commit(Wanted& wanted);
  HubClient::Patience patience() const;
  std::optional<HubFile> look_up(const std::string& revision, const std::string& name,
                                 HubClient::Patience patience);
  void fetch_blob(const HubFile& file);
  void download(const HubFile& file);
  void report(const HubFile& file, std::uint64_t done) const;

  HubSession& session_;
  HubId id_;
  HubCache cache_;
  std::string commit_;
  std::string fallback_;   // the complete commit in the cache, during an update
  bool is_stale_ = false;  // the commit is the cached one, since the hub or its update failed
  bool has_weights_ = false;
  int last_use_ = 0;
  std::map<std::pair<std::string, std::string>, std::optional<HubFile>> answers_;  // by revision and name
  std::map<std::string, HubClient::Listing> listings_;                             // by commit
};

}  // namespace forerun
