#include "io/hub_cache.h"

#include <fcntl.h>

#include <fstream>
#include <random>
#include <utility>

#include "base/fail.h"

namespace forerun {
namespace {

namespace fs = std::filesystem;

// Every change to the cache can fail for the same reasons, which have the same fix.
template <class Change>
auto writing(const Change& change) {
  try {
    return change();
  } catch (const std::runtime_error& error) {
    fail("{}; make room on that disk, or set HF_HUB_CACHE to a writable folder with room", error.what());
  }
}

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

fs::path partial_of(fs::path blob) { return blob += ".incomplete"; }

std::string folder_name(std::string repo) { return "models--" + repo.replace(repo.find('/'), 1, "--"); }

}  // namespace

PartialBlob::PartialBlob(fs::path blob, std::uint64_t size)
    : blob_(std::move(blob)), file_(with_parents(partial_of(blob_)), O_WRONLY | O_CREAT) {
  if (file_.size() > size) fs::resize_file(file_.path(), 0);
  // Some network file systems report no capacity at all.
  const fs::space_info space = fs::space(file_.path());
  const std::uint64_t needed = size - file_.size();
  if (space.capacity > 0 && space.available < needed) {
    fail("the download needs {} more bytes in {}, where {} are free", needed, blob_.parent_path().string(),
         space.available);
  }
}

void PartialBlob::write(std::uint64_t offset, std::string_view piece) const {
  writing([&] { file_.write(offset, std::as_bytes(std::span(piece))); });
}

void PartialBlob::discard() const {
  writing([&] { fs::remove(file_.path()); });
}

void PartialBlob::finish() const {
  writing([&] {
    file_.sync();
    fs::rename(file_.path(), blob_);
  });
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
  writing([&] {
    const Descriptor file(temporary(), O_WRONLY | O_CREAT | O_EXCL);
    file.write(0, std::as_bytes(std::span(commit)));
    fs::rename(file.path(), with_parents(folder_ / "refs" / revision));
  });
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
  writing([&] {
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
  const fs::path path = folder_ / ".no_exist" / commit / name;
  std::error_code ignored;
  fs::create_directories(path.parent_path(), ignored);
  const std::ofstream mark(path);
}

bool HubCache::has_blob(const HubFile& file) const { return size_of(blob(file)) == file.size; }

std::uint64_t HubCache::partial_size(const HubFile& file) const {
  return size_of(partial_of(blob(file))).value_or(0);
}

std::optional<Descriptor> HubCache::try_lock(const HubFile& file) const {
  return writing([&]() -> std::optional<Descriptor> {
    Descriptor lock(with_parents(locks_ / (file.etag + ".lock")), O_RDWR | O_CREAT);
    if (!lock.try_lock()) return std::nullopt;
    return lock;
  });
}

PartialBlob HubCache::open_partial(const HubFile& file) const {
  return writing([&] { return PartialBlob(blob(file), file.size); });
}

fs::path HubCache::blob(const HubFile& file) const { return folder_ / "blobs" / file.etag; }

// Outside refs/ and snapshots/, where a leftover would pass for an entry.
fs::path HubCache::temporary() const {
  std::random_device random;
  return folder_ / fmt::format(".{:08x}{:08x}.tmp", random(), random());
}

}  // namespace forerun
