#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/fail.h"
#include "io/descriptor.h"
#include "io/hub_digest.h"
#include "io/hub_names.h"

namespace forerun {

// Runs a write to the cache, and adds the fix for a full or read-only disk to any error.
auto writing_to_cache(const auto& change) {
  try {
    return change();
  } catch (const std::runtime_error& error) {
    fail("{}; make room on that disk, or set HF_HUB_CACHE to a writable folder with room", error.what());
  }
}

// A blob that is being downloaded into the cache. If the download ends early, its bytes stay on disk, and the
// next download resumes from them, provided that there is a digest to verify the result.
class PartialBlob {
 public:
  PartialBlob(std::filesystem::path blob, const HubFile& file);

  std::uint64_t size() const { return size_; }
  void append(std::string_view piece);
  // Moves the blob into place. If it does not match its digest, deletes it and returns false.
  bool finish();

 private:
  std::filesystem::path blob_;
  Descriptor file_;
  DigestCheck digest_;
  std::uint64_t size_ = 0;
};

// One repository in the cache of huggingface_hub:
//   models--owner--name/blobs/ETAG                  a whole file; ETAG.incomplete until then
//   models--owner--name/snapshots/COMMIT/FILE       a relative link to its blob
//   models--owner--name/.no_exist/COMMIT/FILE       empty: the commit has no such file
//   models--owner--name/refs/REVISION               a commit
//   models--owner--name/.used/REVISION/COMMIT       empty, Forerun's own: REVISION once pointed to COMMIT
//   .locks/models--owner--name/ETAG.lock            held by whoever writes the blob
// Blobs, links and refs appear by renaming, so readers take no lock.
class HubCache {
 public:
  HubCache(const std::filesystem::path& root, const std::string& repo);

  const std::filesystem::path& folder() const { return folder_; }

  std::optional<std::string> commit_of(const std::string& revision) const;
  void set_ref(const std::string& revision, const std::string& commit) const;
  // The commit that `revision` points to, then those that it pointed to before, latest first. The older ones
  // matter when the ref was moved to fetch other files: another quantisation, or the config alone.
  std::vector<std::string> commits_of(const std::string& revision) const;
  void mark_used(const std::string& revision, const std::string& commit) const;

  std::filesystem::path snapshot(const std::string& commit) const;
  bool has(const std::string& commit, const std::string& name) const;
  std::vector<std::string> files(const std::string& commit) const;
  void link(const HubFile& file) const;

  bool known_absent(const std::string& commit, const std::string& name) const;
  void mark_absent(const std::string& commit, const std::string& name) const;

  bool has_blob(const HubFile& file) const;
  std::uint64_t partial_size(const HubFile& file) const;
  std::optional<Descriptor> try_lock(const HubFile& file) const;
  // The caller must hold the file's lock.
  PartialBlob open_partial(const HubFile& file) const;

  // An unused name in the repository's folder.
  std::filesystem::path temporary() const;

 private:
  std::filesystem::path blob(const HubFile& file) const;

  std::filesystem::path folder_;
  std::filesystem::path locks_;
};

}  // namespace forerun
