#pragma once

#include <filesystem>
#include <span>
#include <string>

#include "io/descriptor.h"
#include "schedule/transfers.h"

namespace forerun {

// The prefix cache's files, one for each entry. Several processes may share a folder, with any models.
// Thread-safe.
//
// A file is named after the SHA-256 of the engine's identity, the entry's kind and its prefix. It holds the
// entry's bytes, and then their XXH3 checksum, which also covers the name.
class KvFolder {
 public:
  // Uses a subfolder of `path` that only this user can enter. `identity` must name all that an entry's bits
  // depend on. Throws Error if the folder is not usable.
  KvFolder(const std::filesystem::path& path, std::string identity, std::uint64_t max_bytes);

  bool has(EntryKind kind, const Prefix& prefix) const;
  // These two return false for a file that is missing. read() does so for a damaged file too, and deletes it.
  bool read(EntryKind kind, const Prefix& prefix, std::span<std::byte> bytes) const;
  bool touch(EntryKind kind, const Prefix& prefix) const;
  // Deletes the least recently used files if it needs their room. Throws Error if the disk fails.
  void write(EntryKind kind, const Prefix& prefix, std::span<const std::byte> bytes) const;

 private:
  // Makes the folder, or checks that it is private. It may be deleted or replaced at any time.
  void make_private() const;
  std::filesystem::path path_of(EntryKind kind, const Prefix& prefix) const;
  Descriptor create(const std::filesystem::path& path, std::uint64_t size) const;
  std::uint64_t trim(std::uint64_t wanted) const;

  std::filesystem::path folder_;
  std::string identity_;
  std::uint64_t max_bytes_;
};

}  // namespace forerun
