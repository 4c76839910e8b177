#include "io/hub_repo.h"

#include <algorithm>
#include <thread>

#include "base/fail.h"

namespace forerun {

HubRepo::HubRepo(HubSession& session, HubId id)
    : session_(session), id_(std::move(id)), cache_(session.settings().cache, id_.repo) {
  if (is_commit(id_.revision)) commit_ = id_.revision;
}

std::string HubRepo::commit(RequiredFiles& required) {
  last_use_ = ++session_.uses;
  if (commit_.empty()) choose_commit(required);
  return commit_;
}

void HubRepo::choose_commit(RequiredFiles& required) {
  const std::vector<std::string> known = cache_.commits_of(id_.revision);
  const auto cached = std::ranges::find_if(
      known, [&](const std::string& commit) { return required.first_missing(commit).empty(); });
  if (cached == known.end()) {
    require_reachable(required.first_missing(known.empty() ? "none" : known.front()));
    commit_ = required.ask_for_commit();
    return;
  }
  if (settings().offline) {
    commit_ = *cached;
    return;
  }
  std::optional<HubFile> newest;
  try {
    newest = look_up(id_.revision, required.cached_file(*cached), HubClient::RetryPolicy::kBrief);
  } catch (const Error& error) {
    session_.notify(
        fmt::format("using the cached revision {:.7} of {}, since it cannot be checked for updates: {}",
                    *cached, id_.repo, error.what()));
    commit_ = *cached;
    is_stale_ = true;
    return;
  }
  fallback_ = *cached;
  commit_ = newest ? newest->commit : required.ask_for_commit();
  if (commit_ == fallback_) fallback_.clear();
}

void HubRepo::require_reachable(const std::string& missing) const {
  if (missing.empty() || !settings().offline) return;
  fail(
      "{} is not a folder, and the cache {} lacks {} of its revision {}; unset HF_HUB_OFFLINE and "
      "TRANSFORMERS_OFFLINE to download it",
      id_.repo, settings().cache.string(), missing, id_.revision);
}

HubClient::RetryPolicy HubRepo::retry_policy() const {
  return is_updating() ? HubClient::RetryPolicy::kUpdate : HubClient::RetryPolicy::kFull;
}

std::optional<HubFile> HubRepo::look_up(const std::string& revision, const std::string& name,
                                        std::optional<HubClient::RetryPolicy> policy) {
  if (const auto known = answers_.find({revision, name}); known != answers_.end()) return known->second;
  std::optional<HubFile> file =
      session_.client().look_up(id_, revision, name, policy.value_or(retry_policy()));
  if (!file && revision == commit_) cache_.mark_absent(commit_, name);
  answers_[{file ? file->commit : revision, name}] = file;
  return file;
}

std::vector<HubFile> HubRepo::look_up_briefly(const std::vector<std::string>& names) {
  if (settings().offline || is_stale_) return {};
  std::vector<HubFile> files;
  try {
    for (const std::string& name : names) {
      if (auto file = look_up(commit_, name, HubClient::RetryPolicy::kBrief))
        files.push_back(std::move(*file));
    }
  } catch (const Error&) {
    is_stale_ = true;  // a cached model must open without a network or a token
    return {};
  }
  return files;
}

const HubClient::Listing& HubRepo::list(const std::string& revision,
                                        std::optional<HubClient::RetryPolicy> policy) {
  if (const auto known = listings_.find(revision); known != listings_.end()) return known->second;
  const HubClient::Listing listing = session_.client().list(id_, revision, policy.value_or(retry_policy()));
  return listings_[listing.commit] = listing;
}

std::optional<std::vector<std::string>> HubRepo::list_briefly() {
  if (settings().offline || is_stale_) return std::nullopt;
  if (is_updating()) return list(commit_).files;
  try {
    return list(commit_, HubClient::RetryPolicy::kBrief).files;
  } catch (const Error&) {
    return std::nullopt;  // a cached model must open without a network or a token
  }
}

void HubRepo::fetch(const std::vector<HubFile>& files) {
  for (const HubFile& file : files) fetch_blob(file);
  for (const HubFile& file : files) cache_.link(file);
}

void HubRepo::read(const HubFile& file, HubClient::ByteRange range,
                   const std::function<void(std::string_view)>& take) {
  session_.client().read(id_, file, range, retry_policy(), take);
}

void HubRepo::fetch_blob(const HubFile& file) {
  constexpr std::chrono::milliseconds kLockPoll{50};
  if (cache_.has_blob(file)) return;
  for (std::uint64_t seen = 0;; std::this_thread::sleep_for(kLockPoll)) {
    if (const std::optional<Descriptor> lock = cache_.try_lock(file))
      return cache_.has_blob(file) ? report(file, file.size) : download(file);
    seen = std::max(seen, cache_.partial_size(file));  // the progress of whoever holds the lock
    report(file, seen);
  }
}

// After a digest mismatch it retries from byte 0, which fixes a damaged partial file or a transfer error.
void HubRepo::download(const HubFile& file) {
  if (file.digest.empty())
    session_.notify_once(fmt::format("{} gives no digest for some files of {}, so only their size is checked",
                                     settings().endpoint, id_.repo));
  const auto try_download = [&] {
    PartialBlob blob = cache_.open_partial(file);
    report(file, blob.size());
    read(file, {blob.size(), file.size}, [&](std::string_view piece) {
      blob.append(piece);
      report(file, blob.size());
    });
    return blob.finish();
  };
  if (try_download()) return;
  session_.notify(
      fmt::format("{} of {} does not match its digest, so it is fetched again", file.name, id_.repo));
  if (try_download()) return;
  fail(
      "{} of {} arrived damaged twice: it does not match the digest {} that {} gives; check your proxy and "
      "HF_ENDPOINT, then try again",
      file.name, id_.repo, file.digest, settings().endpoint);
}

void HubRepo::report(const HubFile& file, std::uint64_t done) const {
  if (session_.on_progress) session_.on_progress(file.name, std::min(done, file.size), file.size);
}

// Sets the ref after a first download, without waiting for the load: no older revision needs protecting.
void HubRepo::note_complete(bool with_weights) {
  has_weights_ |= with_weights;
  if (!settings().offline && !is_stale_ && !is_updating() && !cache_.commit_of(id_.revision))
    cache_.set_ref(id_.revision, commit_);
}

bool HubRepo::is_named_in(const std::string& message) const {
  return message.find(id_.repo) != std::string::npos ||
         message.find(cache_.folder().string() + '/') != std::string::npos;
}

void HubRepo::drop_update(const std::string& reason) {
  commit_ = std::exchange(fallback_, "");
  is_stale_ = true;
  has_weights_ = false;
  session_.notify(fmt::format("using the cached revision {:.7} of {}, since its update failed: {}", commit_,
                              id_.repo, reason));
}

// The ref moves only with weights: a config-only download must not displace a revision that has them.
void HubRepo::move_ref() {
  if (!has_weights_ || settings().offline || is_commit(id_.revision)) return;
  const std::optional<std::string> before = cache_.commit_of(id_.revision);
  if (is_stale_ && before == commit_) return;
  if (before && before != commit_) cache_.mark_used(id_.revision, *before);
  cache_.mark_used(id_.revision, commit_);
  if (is_stale_) return;
  try {
    cache_.set_ref(id_.revision, commit_);
    if (is_updating())
      session_.notify(fmt::format("updated {} from revision {:.7} to {:.7}", id_.repo, fallback_, commit_));
  } catch (const Error& error) {
    session_.notify(
        fmt::format("the cache does not record revision {:.7} of {}: {}", commit_, id_.repo, error.what()));
  }
  fallback_.clear();
}

}  // namespace forerun
