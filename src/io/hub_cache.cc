#include "io/hub_cache.h"

#include <fcntl.h>

#include <algorithm>
#include <fstream>
#include <random>
#include <utility>

#include "io/files.h"

namespace forerun {
namespace {

fs::path with_parents(fs::path path) {
  std::error_code error;
  fs::create_directories(path.parent_path(), error);
  if (error) fail("cannot create {}: {}", path.parent_path().string(), error.message());
  return path;
}

std::optional<std::uint64_t> size_of(const fs::path& path) {
  std::error_code error;
  const std::uint64_t size = fs::file_size(path, error);
  return error ? std::nullopt : std::optional(size);
}

// Creates an empty marker file. Markers are optional, so failure (in a read-only cache, say) is ignored.
void touch(const fs::path& path) {
  std::error_code ignored;
  fs::create_directories(path.parent_path(), ignored);
  const std::ofstream mark(path);
}

fs::path partial_of(fs::path blob) { return blob += ".incomplete"; }

std::string folder_name(std::string repo) { return "models--" + repo.replace(repo.find('/'), 1, "--"); }

}  // namespace

PartialBlob::PartialBlob(fs::path blob, const HubFile& file)
    : blob_(std::move(blob)), file_(with_parents(partial_of(blob_)), O_RDWR | O_CREAT), digest_(file) {
  if (file_.size() > file.size || file.digest.empty()) file_.resize(0);
  // Some network file systems report no capacity at all.
  const fs::space_info space = fs::space(file_.path());
  const std::uint64_t needed = file.size - file_.size();
  if (space.capacity > 0 && space.available < needed) {
    fail("the download needs {} more bytes in {}, where {} are free", needed, blob_.parent_path().string(),
         space.available);
  }
  constexpr std::uint64_t kPiece = 1 << 20;
  size_ = file_.size();
  for (std::uint64_t at = 0; at < size_; at += kPiece)
    digest_.add(file_.read_string(at, std::min(kPiece, size_ - at)));
}

void PartialBlob::append(std::string_view piece) {
  writing_to_cache([&] { file_.write(size_, std::as_bytes(std::span(piece))); });
  digest_.add(piece);
  size_ += piece.size();
}

bool PartialBlob::finish() {
  if (!digest_.passes()) {
    writing_to_cache([&] { fs::remove(file_.path()); });
    return false;
  }
  writing_to_cache([&] {
    file_.sync();
    fs::rename(file_.path(), blob_);
  });
  return true;
}

HubCache::HubCache(const fs::path& root, const std::string& repo)
    : folder_(root / folder_name(repo)), locks_(root / ".locks" / folder_name(repo)) {}

std::optional<std::string> HubCache::commit_of(const std::string& revision) const {
  if (is_commit(revision)) return revision;
  std::string commit;
  std::ifstream(folder_ / "refs" / revision) >> commit;
  return is_commit(commit) ? std::optional(commit) : std::nullopt;
}

void HubCache::set_ref(const std::string& revision, const std::string& commit) const {
  if (commit_of(revision) == commit) return;
  writing_to_cache([&] {
    const Descriptor file(temporary(), O_WRONLY | O_CREAT | O_EXCL);
    file.write(0, std::as_bytes(std::span(commit)));
    file.sync();
    fs::rename(file.path(), with_parents(folder_ / "refs" / revision));
  });
}

std::vector<std::string> HubCache::commits_of(const std::string& revision) const {
  std::vector<std::pair<fs::file_time_type, std::string>> marks;
  std::error_code error;
  for (fs::directory_iterator entry(folder_ / ".used" / revision, error), end; entry != end;
       entry.increment(error)) {
    if (std::string name = entry->path().filename().string(); is_commit(name))
      marks.emplace_back(entry->last_write_time(error), std::move(name));
  }
  std::sort(marks.rbegin(), marks.rend());
  std::vector<std::string> commits;
  if (const std::optional<std::string> commit = commit_of(revision)) commits.push_back(*commit);
  for (const auto& [time, commit] : marks) commits.push_back(commit);
  return commits;
}

void HubCache::mark_used(const std::string& revision, const std::string& commit) const {
  touch(folder_ / ".used" / revision / commit);
}

fs::path HubCache::snapshot(const std::string& commit) const { return folder_ / "snapshots" / commit; }

bool HubCache::has(const std::string& commit, const std::string& name) const {
  return size_of(snapshot(commit) / name).has_value();
}

std::vector<std::string> HubCache::files(const std::string& commit) const {
  std::vector<std::string> names;
  std::error_code error;
  for (fs::recursive_directory_iterator entry(snapshot(commit), error), end; entry != end;
       entry.increment(error))
    names.push_back(entry->path().lexically_relative(snapshot(commit)).string());
  return names;
}

void HubCache::link(const HubFile& file) const {
  writing_to_cache([&] {
    const fs::path path = with_parents(snapshot(file.commit) / file.name);
    const fs::path link = temporary();
    fs::create_symlink(blob(file).lexically_relative(path.parent_path()), link);
    fs::rename(link, path);
  });
}

bool HubCache::known_absent(const std::string& commit, const std::string& name) const {
  return size_of(folder_ / ".no_exist" / commit / name).has_value();
}

void HubCache::mark_absent(const std::string& commit, const std::string& name) const {
  touch(folder_ / ".no_exist" / commit / name);
}

bool HubCache::has_blob(const HubFile& file) const { return size_of(blob(file)) == file.size; }

std::uint64_t HubCache::partial_size(const HubFile& file) const {
  return size_of(partial_of(blob(file))).value_or(0);
}

std::optional<Descriptor> HubCache::try_lock(const HubFile& file) const {
  return writing_to_cache([&]() -> std::optional<Descriptor> {
    Descriptor lock(with_parents(locks_ / (file.etag + ".lock")), O_RDWR | O_CREAT);
    if (!lock.try_lock()) return std::nullopt;
    return lock;
  });
}

PartialBlob HubCache::open_partial(const HubFile& file) const {
  return writing_to_cache([&] { return PartialBlob(blob(file), file); });
}

fs::path HubCache::blob(const HubFile& file) const { return folder_ / "blobs" / file.etag; }

// The name lies outside refs/ and snapshots/, where a leftover file would be mistaken for an entry.
fs::path HubCache::temporary() const {
  std::random_device random;
  return folder_ / fmt::format(".{:08x}{:08x}.tmp", random(), random());
}

}  // namespace forerun
