// link_probe RANK IN OUT [die]: one of two ranks on a GPU, whose hosts talk through the file descriptors IN
// and OUT. Their first collectives are captured in a graph. With `die`, this rank then exits silently.
#include <unistd.h>

#include <cstdio>
#include <cstring>
#include <string>

#include "backend/arena.h"
#include "backend/cuda/cuda_backend.h"
#include "backend/downloader.h"

namespace {

using namespace forerun;

class PipeLink final : public Link {
 public:
  PipeLink(int rank, int in, int out) : rank_(rank), in_(in), out_(out) {}

  void all_gather(const void* own, void* all, std::size_t bytes) override {
    std::memcpy(static_cast<char*>(all) + rank_ * bytes, own, bytes);
    const auto size = static_cast<ssize_t>(bytes);
    FORERUN_CHECK(write(out_, own, bytes) == size &&
                  read(in_, static_cast<char*>(all) + (1 - rank_) * bytes, bytes) == size);
  }

  void all_to_all(const void*, std::span<const Extent>, void*, std::span<const Extent>) override {
    FORERUN_CHECK(false);
  }

 private:
  int rank_;
  int in_;
  int out_;
};

}  // namespace

int main(int argc, char** argv) {
  constexpr int kCount = 1 << 18;
  const int rank = std::stoi(argv[1]);
  PipeLink hosts(rank, std::stoi(argv[2]), std::stoi(argv[3]));
  const std::unique_ptr<Backend> backend = make_cuda_backend(1);
  const std::unique_ptr<Link> link = backend->link(rank, 2, hosts);
  Arena arena(*backend);
  const DeviceSpan<int> own = arena.copy_of(std::vector(kCount, 10 + rank));
  const DeviceSpan<int> gathered = arena.span<int>(2 * kCount);
  const DeviceSpan<int> swapped = arena.span<int>(2);
  const Graph graph = backend->capture([&] {
    const Extent extents[] = {{0, sizeof(int)}, {sizeof(int), sizeof(int)}};
    link->all_gather(own.data, gathered.data, kCount * sizeof(int));
    link->all_to_all(own.data, extents, swapped.data, extents);
  });
  Downloader downloader(*backend);
  for (int round = 0; round < 2; ++round) {
    graph();
    const int last = downloader.fetch(gathered).back();
    std::printf("%d %d\n", downloader.fetch(swapped).front(), last);
    std::fflush(stdout);
    if (argc > 4) _exit(0);
  }
}
