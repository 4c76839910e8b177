// NCCL is loaded only when ranks need it, so the command starts without it.
#include <dlfcn.h>

#include <chrono>
#include <condition_variable>
#include <cstdio>
#include <cstdlib>
#include <exception>
#include <mutex>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "backend/cuda/kernels.cuh"
#include "forerun/error.h"

#if __has_include(<nccl.h>)
#include <nccl.h>

namespace forerun::cuda {
namespace {

void* find_in_nccl(const char* name) {
  static void* const library = dlopen("libnccl.so.2", RTLD_NOW);
  if (library == nullptr)
    throw Error("ranks on GPUs need NCCL; install libnccl.so.2, or put its folder on LD_LIBRARY_PATH");
  return dlsym(library, name);
}

// NOLINTNEXTLINE(bugprone-macro-parentheses): it declares the name
#define FORERUN_NCCL(name) decltype(&::name) name = reinterpret_cast<decltype(&::name)>(find_in_nccl(#name))

class NcclLink final : public Link {
 public:
  NcclLink(Stream& stream, int rank, int size, Link& hosts) : stream_(stream) {
    // NCCL otherwise connects an algorithm at its first use, which may be inside a graph's capture.
    setenv("NCCL_RUNTIME_CONNECT", "0", /*replace=*/0);
    ncclUniqueId own{};
    if (rank == 0) check(ncclGetUniqueId(&own));
    std::vector<char> ids(size * sizeof own);
    hosts.all_gather(&own, ids.data(), sizeof own);
    memcpy(&own, ids.data(), sizeof own);
    check(ncclCommInitRank(&group_, size, own, rank));
    connect(size);
    watchdog_ = std::jthread([this](const std::stop_token& stop) { watch(stop); });
  }
  ~NcclLink() override {
    watchdog_ = {};
    std::uncaught_exceptions() > 0 ? ncclCommAbort(group_) : ncclCommDestroy(group_);
  }
  NcclLink(const NcclLink&) = delete;
  NcclLink& operator=(const NcclLink&) = delete;

  void all_gather(const void* own, void* all, std::size_t bytes) override {
    const std::scoped_lock lock(calls_);
    stream_.enter(Part::kBetween);
    check(ncclAllGather(own, all, bytes, ncclChar, group_, stream_.handle()));
  }

  void all_to_all(const void* from, std::span<const Extent> sent, void* to,
                  std::span<const Extent> received) override {
    const std::scoped_lock lock(calls_);
    stream_.enter(Part::kBetween);
    check(ncclGroupStart());
    for (int rank = 0; rank < std::ssize(sent); ++rank) {
      if (const auto [offset, bytes] = sent[rank]; bytes > 0)
        check(ncclSend(static_cast<const char*>(from) + offset, bytes, ncclChar, rank, group_,
                       stream_.handle()));
      if (const auto [offset, bytes] = received[rank]; bytes > 0)
        check(ncclRecv(static_cast<char*>(to) + offset, bytes, ncclChar, rank, group_, stream_.handle()));
    }
    check(ncclGroupEnd());
  }

 private:
  // Sends and receives connect at their first use, whatever NCCL_RUNTIME_CONNECT says. So every pair of ranks
  // talks once now.
  void connect(int size) {
    constexpr std::size_t kBytes = 1 << 20;  // enough for NCCL to use all its channels
    const Memory memory = allocate_device(2 * size * kBytes);
    char* const from = static_cast<char*>(memory.get());
    std::vector<Extent> extents(size);
    for (int rank = 0; rank < size; ++rank) extents[rank] = {rank * kBytes, kBytes};
    all_to_all(from, extents, from + size * kBytes, extents);
    all_gather(from, from + size * kBytes, kBytes);
    cuda::check(cudaStreamSynchronize(stream_.handle()), "to connect the ranks");
  }

  // A collective's kernel waits for a dead peer for ever, and the host waits for the kernel. NCCL reports a
  // broken connection only when asked, and a peer that is merely silent not at all.
  void watch(const std::stop_token& stop) {
    constexpr std::chrono::milliseconds kPeriod{100};
    constexpr std::chrono::minutes kLongestWait{10};
    std::mutex mutex;
    std::unique_lock sleeping(mutex);
    std::condition_variable_any never;
    std::uint64_t last_wait = 0;
    std::chrono::milliseconds waited{};
    while (!never.wait_for(sleeping, stop, kPeriod, [&] { return stop.stop_requested(); })) {
      ncclResult_t status = ncclSuccess;
      ncclCommGetAsyncError(group_, &status);
      if (status != ncclSuccess && status != ncclInProgress) abort_job(ncclGetErrorString(status));
      const std::uint64_t wait = stream_.current_wait();
      waited = wait != 0 && wait == std::exchange(last_wait, wait) ? waited + kPeriod : kPeriod;
      if (waited > kLongestWait) abort_job("no answer came for 10 minutes");
    }
  }

  // The other ranks cannot go on without this communicator, so the process ends, as after an error in MPI.
  // ncclCommAbort releases the kernels, whose results are then invalid. It can hang, so it runs on a thread
  // of its own.
  [[noreturn]] void abort_job(const char* why) {
    std::fprintf(stderr, "forerun: NCCL lost another rank: %s; see that rank's log, or set NCCL_DEBUG=WARN\n",
                 why);
    stream_.abandon();
    std::thread([this] {
      const std::scoped_lock lock(calls_);
      ncclCommAbort(group_);
      std::_Exit(1);
    }).detach();
    std::this_thread::sleep_for(std::chrono::seconds(10));
    std::_Exit(1);
  }

  void check(ncclResult_t status) const {
    if (status != ncclSuccess)
      throw Error(std::string("NCCL failed: ") + ncclGetErrorString(status) + "; NCCL_DEBUG=WARN tells more");
  }

  FORERUN_NCCL(ncclGetErrorString);
  FORERUN_NCCL(ncclGetUniqueId);
  FORERUN_NCCL(ncclCommInitRank);
  FORERUN_NCCL(ncclCommGetAsyncError);
  FORERUN_NCCL(ncclCommAbort);
  FORERUN_NCCL(ncclCommDestroy);
  FORERUN_NCCL(ncclAllGather);
  FORERUN_NCCL(ncclGroupStart);
  FORERUN_NCCL(ncclGroupEnd);
  FORERUN_NCCL(ncclSend);
  FORERUN_NCCL(ncclRecv);
  Stream& stream_;
  ncclComm_t group_ = nullptr;
  std::mutex calls_;  // one thread at a time may operate a communicator
  std::jthread watchdog_;
};

}  // namespace

std::unique_ptr<Link> make_link(Stream& stream, int rank, int size, Link& hosts) {
  return std::make_unique<NcclLink>(stream, rank, size, hosts);
}

}  // namespace forerun::cuda
#else
std::unique_ptr<forerun::Link> forerun::cuda::make_link(Stream&, int, int, Link&) {
  throw Error("ranks on GPUs need NCCL, and this build had no nccl.h; install it, and build again");
}
#endif
