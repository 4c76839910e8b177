// Splits the GPU's time into Parts, with tiny kernels that wait for earlier ones and read the clock.
#include <array>

#include "backend/cuda/kernels.cuh"

namespace forerun::cuda {
namespace {

constexpr std::array kNames{"layers", "scans", "lookup", "bookkeeping", "between"};

struct PartTimes {
  unsigned long long nanoseconds[kNames.size() + 1];
};

__device__ PartTimes part_times;

__global__ void stamp_kernel(Change change) {
  let_next_kernel_start();
  wait_for_earlier_kernels();
  unsigned long long now = 0;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  // Adding to one part and taking from the next needs no load, which the next kernel would wait for.
  atomicAdd(&part_times.nanoseconds[static_cast<int>(change.from)], now);
  atomicAdd(&part_times.nanoseconds[static_cast<int>(change.to)], -now);
}

class StampMeter final : public Meter {
 public:
  explicit StampMeter(Stream& stream) : stream_(stream) { stream_.stamp_with(stamp_kernel); }
  ~StampMeter() override { stream_.stop_stamping(); }
  StampMeter(const StampMeter&) = delete;
  StampMeter& operator=(const StampMeter&) = delete;

  std::vector<TimedPart> read() override {
    PartTimes now{};
    stream_.enter(Part::kPaused);
    check(cudaStreamSynchronize(stream_.handle()), "while running the model");
    check(cudaMemcpyFromSymbol(&now, part_times, sizeof now), "to download");
    std::vector<TimedPart> parts;
    parts.reserve(kNames.size());
    for (std::size_t i = 0; i < kNames.size(); ++i)
      parts.push_back({kNames[i], 1e-9 * static_cast<double>(now.nanoseconds[i] - before_.nanoseconds[i])});
    before_ = now;
    stream_.enter(Part::kBetween);
    return parts;
  }

 private:
  Stream& stream_;
  PartTimes before_{};
};

}  // namespace

std::unique_ptr<Meter> make_meter(Stream& stream) { return std::make_unique<StampMeter>(stream); }

}  // namespace forerun::cuda
