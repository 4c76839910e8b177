#include "io/hub_headers.h"

#include <fcntl.h>

#include <algorithm>
#include <utility>

#include "io/gguf/architectures.h"
#include "io/gguf/names.h"

namespace forerun {
namespace {

class SparseCopy {
 public:
  SparseCopy(HubRepo& repo, const HubFile& file, const fs::path& path)
      : repo_(repo), file_(file), copy_(writing_to_cache([&] {
          fs::create_directories(path.parent_path());
          Descriptor copy(path, O_RDWR | O_CREAT | O_EXCL);
          copy.resize(file.size);
          return copy;
        })) {}

  // A GGUF header does not state its length, so each request doubles the range fetched so far.
  void fill_gguf_header() {
    constexpr std::uint64_t kLongestDivisors = 1 << 16;
    std::uint64_t held = 0;
    const auto tensors = gguf::scan_header(copy_, [&](std::uint64_t offset, std::uint64_t count) {
      if (offset + count <= held) return;
      const std::uint64_t end = std::max(offset + count, 2 * held);
      fill(std::exchange(held, end), end);
    });
    // Also fetch the RoPE divisors: this one tensor is part of the config.
    if (const auto found = tensors.find(gguf::kRopeDivisors); found != tensors.end()) {
      const gguf::Tensor& divisors = found->second;
      fill(std::max(divisors.offset, held), divisors.offset + std::min(divisors.bytes, kLongestDivisors));
    }
  }

  // A length that is out of bounds is left for the reader of safetensors to refuse.
  void fill_safetensors_header() {
    constexpr std::uint64_t kLongestHeader = 100'000'000;
    std::uint64_t length = 0;
    if (file_.size < sizeof length) return;
    fill(0, sizeof length);
    copy_.read(0, std::as_writable_bytes(std::span(&length, 1)));
    if (length <= kLongestHeader) fill(sizeof length, sizeof length + length);
  }

 private:
  void fill(std::uint64_t begin, std::uint64_t end) {
    repo_.read(file_, {begin, std::min(end, file_.size)}, [&](std::string_view piece) {
      writing_to_cache([&] { copy_.write(begin, std::as_bytes(std::span(piece))); });
      begin += piece.size();
    });
  }

  HubRepo& repo_;
  const HubFile& file_;
  Descriptor copy_;
};

}  // namespace

HeaderPreview::HeaderPreview(std::string commit, fs::path folder)
    : commit_(std::move(commit)), folder_(std::move(folder)) {}

// Delegating makes the destructor run if the body throws.
HeaderPreview::HeaderPreview(HubRepo& repo, std::string commit, const std::vector<HubFile>& missing)
    : HeaderPreview(std::move(commit), repo.cache().temporary()) {
  const HubCache& cache = repo.cache();
  for (const HubFile& file : missing) {
    SparseCopy copy(repo, file, folder_ / file.name);
    file.name.ends_with(gguf::kExtension) ? copy.fill_gguf_header() : copy.fill_safetensors_header();
  }
  writing_to_cache([&] {
    for (const std::string& name : cache.files(commit_)) {
      // Another process may have finished a missing file by now.
      if (!cache.has(commit_, name) || fs::exists(folder_ / name)) continue;
      fs::create_directories((folder_ / name).parent_path());
      fs::create_symlink(fs::absolute(cache.snapshot(commit_) / name), folder_ / name);
    }
  });
}

HeaderPreview::~HeaderPreview() {
  std::error_code ignored;
  fs::remove_all(folder_, ignored);
}

}  // namespace forerun
