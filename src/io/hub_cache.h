#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "io/descriptor.h"
#include "io/hub_names.h"

namespace forerun {

// A blob on its way into the cache. Its bytes stay on disk if the download ends early.
class PartialBlob {
 public:
  PartialBlob(std::filesystem::path blob, std::uint64_t size);

  std::uint64_t size() const { return file_.size(); }
  void write(std::uint64_t offset, std::string_view piece) const;
  void discard() const;
  void finish() const;

 private:
  std::filesystem::path blob_;
  Descriptor file_;
};

// One repository in the cache of huggingface_hub:
//   models--owner--name/blobs/ETAG                  a whole file; ETAG.incomplete until then
//   models--owner--name/snapshots/COMMIT/FILE       a relative link to its blob
//   models--owner--name/.no_exist/COMMIT/FILE       empty: the commit has no such file
//   models--owner--name/refs/REVISION               a commit
//   .locks/models--owner--name/ETAG.lock            held by whoever writes the blob
// Blobs, links and refs appear by renaming, so readers take no lock.
class HubCache {
 public:
  HubCache(const std::filesystem::path& root, const std::string& repo);

  std::optional<std::string> commit_of(const std::string& revision) const;
  void set_ref(const std::string& revision, const std::string& commit) const;

  std::filesystem::path snapshot(const std::string& commit) const;
  bool has(const std::string& commit, const std::string& name) const;
  std::vector<std::string> files(const std::string& commit) const;
  void link(const HubFile& file) const;

  bool known_absent(const std::string& commit, const std::string& name) const;
  // A mark only saves a request, so a read-only cache goes without it.
  void mark_absent(const std::string& commit, const std::string& name) const;

  bool has_blob(const HubFile& file) const;
  std::uint64_t partial_size(const HubFile& file) const;
  std::optional<Descriptor> try_lock(const HubFile& file) const;
  // The caller holds the file's lock.
  PartialBlob open_partial(const HubFile& file) const;

 private:
  std::filesystem::path blob(const HubFile& file) const;
  std::filesystem::path temporary() const;

  std::filesystem::path folder_;
  std::filesystem::path locks_;
};

}  // namespace forerun
