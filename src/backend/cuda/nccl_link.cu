// NCCL is loaded only when ranks need it, so the command starts without it.
#include <dlfcn.h>

#include <exception>
#include <string>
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
    ncclUniqueId own{};
    if (rank == 0) check(ncclGetUniqueId(&own));
    std::vector<char> ids(size * sizeof own);
    hosts.all_gather(&own, ids.data(), sizeof own);
    memcpy(&own, ids.data(), sizeof own);
    check(ncclCommInitRank(&group_, size, own, rank));
  }
  ~NcclLink() override { std::uncaught_exceptions() > 0 ? ncclCommAbort(group_) : ncclCommDestroy(group_); }
  NcclLink(const NcclLink&) = delete;
  NcclLink& operator=(const NcclLink&) = delete;

  void all_gather(const void* own, void* all, std::size_t bytes) override {
    stream_.enter(Part::kBetween);
    check(ncclAllGather(own, all, bytes, ncclChar, group_, stream_.handle()));
  }

  void all_to_all(const void* from, std::span<const Extent> sent, void* to,
                  std::span<const Extent> received) override {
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
  void check(ncclResult_t status) const {
    if (status != ncclSuccess)
      throw Error(std::string("NCCL failed: ") + ncclGetErrorString(status) + "; NCCL_DEBUG=WARN tells more");
  }

  FORERUN_NCCL(ncclGetErrorString);
  FORERUN_NCCL(ncclGetUniqueId);
  FORERUN_NCCL(ncclCommInitRank);
  FORERUN_NCCL(ncclCommAbort);
  FORERUN_NCCL(ncclCommDestroy);
  FORERUN_NCCL(ncclAllGather);
  FORERUN_NCCL(ncclGroupStart);
  FORERUN_NCCL(ncclGroupEnd);
  FORERUN_NCCL(ncclSend);
  FORERUN_NCCL(ncclRecv);
  Stream& stream_;
  ncclComm_t group_ = nullptr;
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
