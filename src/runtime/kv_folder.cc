#include "runtime/kv_folder.h"

#include <fcntl.h>
#include <fmt/ranges.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

#include <algorithm>
#include <cstring>
#include <random>

#include "base/sha256.h"

namespace forerun {
namespace {

namespace fs = std::filesystem;

// Holds the sum of the files' sizes, and is the lock for changing it. After a crash it can only be too high.
constexpr const char* kUsageFile = "usage";

XXH128_hash_t checksum_of(const fs::path& path, std::span<const std::byte> bytes) {
  const std::string name = path.filename();
  return XXH3_128bits_withSeed(bytes.data(), bytes.size(), XXH3_64bits(name.data(), name.size()));
}

// The kernel's own times are too coarse to order the blocks of one prefix.
bool mark_used(const fs::path& path) {
  std::error_code error;
  fs::last_write_time(path, fs::file_time_type::clock::now(), error);
  return !error;
}

}  // namespace

KvFolder::KvFolder(const fs::path& path, std::string identity, std::uint64_t max_bytes)
    : folder_(fs::absolute(path) / fmt::format("forerun-kv-{}", geteuid())),
      identity_(std::move(identity)),
      max_bytes_(max_bytes) {
  make_private();
}

void KvFolder::make_private() const {
  std::error_code error;
  fs::create_directories(folder_.parent_path(), error);
  if (!error && mkdir(folder_.c_str(), S_IRWXU) != 0 && errno != EEXIST)
    error = {errno, std::generic_category()};
  if (error)
    fail("cannot make {}: {}; give --kv-dir a folder that you can write to", folder_.string(),
         error.message());
  // Whoever can write there could change answers, and whoever can read there could recover prompts.
  struct stat status{};
  if (lstat(folder_.c_str(), &status) != 0 || !S_ISDIR(status.st_mode) || status.st_uid != geteuid() ||
      (status.st_mode & (S_IRWXG | S_IRWXO)) != 0)
    fail("{} must be a folder of your own that others cannot enter; delete it, or use another --kv-dir",
         folder_.string());
}

fs::path KvFolder::path_of(EntryKind kind, const Prefix& prefix) const {
  const std::string key = std::string(prefix.begin(), prefix.end()) + static_cast<char>(kind) + identity_;
  return folder_ / fmt::format("{:02x}.kv", fmt::join(sha256(key), ""));
}

bool KvFolder::has(EntryKind kind, const Prefix& prefix) const {
  return access(path_of(kind, prefix).c_str(), F_OK) == 0;
}

bool KvFolder::touch(EntryKind kind, const Prefix& prefix) const { return mark_used(path_of(kind, prefix)); }

bool KvFolder::read(EntryKind kind, const Prefix& prefix, std::span<std::byte> bytes) const {
  const fs::path path = path_of(kind, prefix);
  try {
    make_private();
    const Descriptor file(path, O_RDONLY);
    if (XXH128_hash_t stored; file.size() == bytes.size() + sizeof stored) {
      file.read(0, bytes);
      file.read(bytes.size(), std::as_writable_bytes(std::span(&stored, 1)));
      if (XXH128_isEqual(stored, checksum_of(path, bytes)) != 0) {
        mark_used(path);
        return true;
      }
    }
    unlink(path.c_str());
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the file is missing, or cannot be read now
  }
  return false;
}

// Deletes the oldest files until the rest take at most `wanted` bytes, and returns what they take.
std::uint64_t KvFolder::trim(std::uint64_t wanted) const {
  std::vector<std::tuple<fs::file_time_type, std::uint64_t, fs::path>> files;
  std::uint64_t total = 0;
  std::error_code error;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder_, error)) {
    const std::uint64_t size = entry.file_size(error);
    if (error || entry.path().filename() == kUsageFile) continue;
    files.emplace_back(entry.last_write_time(error), size, entry.path());
    total += size;
  }
  std::ranges::sort(files);
  for (auto file = files.begin(); file != files.end() && total > wanted; ++file) {
    fs::remove(get<fs::path>(*file), error);
    total -= get<std::uint64_t>(*file);
  }
  return total;
}

// Creates a file at its full size under the lock, so that all processes together keep to the limit.
Descriptor KvFolder::create(const fs::path& path, std::uint64_t size) const {
  make_private();
  const Descriptor usage(folder_ / kUsageFile, O_RDWR | O_CREAT, S_IRUSR | S_IWUSR);
  if (flock(usage.number(), LOCK_EX) != 0)
    fail("cannot lock {}: {}", usage.path().string(), std::strerror(errno));
  std::uint64_t used = UINT64_MAX;
  if (usage.size() == sizeof used) usage.read(0, std::as_writable_bytes(std::span(&used, 1)));
  // Trimming reads the whole folder, so it makes room for many files.
  if (used > max_bytes_ - size) used = trim((max_bytes_ - size) / 8 * 7);
  used += size;
  usage.write(0, std::as_bytes(std::span(&used, 1)));
  usage.resize(sizeof used);
  Descriptor file(path, O_WRONLY | O_CREAT | O_EXCL, S_IRUSR | S_IWUSR);
  file.resize(size);
  return file;
}

void KvFolder::write(EntryKind kind, const Prefix& prefix, std::span<const std::byte> bytes) const {
  const fs::path path = path_of(kind, prefix);
  const std::uint64_t size = bytes.size() + sizeof(XXH128_hash_t);
  if (mark_used(path)) return;
  if (size > max_bytes_) fail("an entry takes {} bytes, which is more than --kv-dir-gib allows", size);
  const fs::path unfinished =
      fs::path(path).replace_extension(fmt::format("{:08x}.tmp", std::random_device()()));
  try {
    const Descriptor file = create(unfinished, size);
    const XXH128_hash_t checksum = checksum_of(path, bytes);
    file.write(0, bytes);
    file.write(bytes.size(), std::as_bytes(std::span(&checksum, 1)));
  } catch (const Error&) {
    unlink(unfinished.c_str());
    throw;
  }
  std::error_code trimmed;  // another process may have needed the room meanwhile
  fs::rename(unfinished, path, trimmed);
  mark_used(path);
}

}  // namespace forerun
