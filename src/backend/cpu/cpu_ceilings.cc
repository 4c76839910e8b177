#include "backend/cpu/cpu_ceilings.h"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <utility>
#include <vector>

#include "base/stopwatch.h"

namespace forerun::cpu {
namespace {

class CpuCeilings final : public Ceilings {
 public:
  CpuCeilings(const Kernels& kernels, ThreadPool& pool)
      : kernels_(kernels), pool_(pool), data_(allocate_host(kPieces * kPieceBytes, Pages::kHuge)) {
    pool_.split(kPieces,
                [&](int begin, int end) { std::memset(piece(begin), 0x5a, (end - begin) * kPieceBytes); });
  }

  double read_bandwidth() override {
    double best = 0;
    for (const auto& [streams, prefetch] : {std::pair{1, true}, {4, true}, {4, false}}) {
      const Stopwatch watch;
      pool_.split(kPieces, [&](int begin, int end) {
        kernels_.read(piece(begin), (end - begin) * kPieceBytes, streams, prefetch);
      });
      best = std::max(best, kPieces * kPieceBytes / watch.seconds());
    }
    return best;
  }

  double peak_flops() override {
    std::vector<double> done(pool_.size());
    const Stopwatch watch;
    pool_.on_all([&](int thread) { done[thread] = kernels_.multiply(5'000'000); });
    return std::reduce(done.begin(), done.end()) / watch.seconds();
  }

 private:
  static constexpr int kPieces = 768;  // well beyond any last-level cache
  static constexpr std::size_t kPieceBytes = 1 << 20;

  char* piece(int index) const { return static_cast<char*>(data_.get()) + index * kPieceBytes; }

  const Kernels& kernels_;
  ThreadPool& pool_;
  Memory data_;
};

}  // namespace

std::unique_ptr<Ceilings> make_ceilings(const Kernels& kernels, ThreadPool& pool) {
  return std::make_unique<CpuCeilings>(kernels, pool);
}

}  // namespace forerun::cpu
