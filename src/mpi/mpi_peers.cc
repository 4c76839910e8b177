// The only file that sees MPI. An error in any of its calls ends the job, which is MPI's default.
#include <mpi.h>

#include <chrono>
#include <cstdlib>
#include <cstring>
#include <exception>
#include <thread>

#include "comm/peers.h"

namespace forerun {
namespace {

enum Tag { kMessage, kData };

// A rank that fails may leave others inside a collective call. It then makes no more collective calls, and
// its exit ends the MPI job.
bool has_failed = false;
bool is_failing() { return has_failed |= std::uncaught_exceptions() > 0; }

int count_of(std::size_t bytes) {
  if (bytes > INT32_MAX) MPI_Abort(MPI_COMM_WORLD, 1);
  return static_cast<int>(bytes);
}

class MpiWindow final : public Window {
 public:
  MpiWindow(MPI_Comm group, int rank, int size, std::size_t bytes)
      : rank_(rank), start_(sizeof(std::uint64_t) * 2 * size) {
    MPI_Win_allocate(static_cast<MPI_Aint>(start_ + bytes), 1, MPI_INFO_NULL, group,
                     static_cast<void*>(&base_), &window_);
    std::memset(base_, 0, start_);
    MPI_Win_lock_all(MPI_MODE_NOCHECK, window_);
    MPI_Win_sync(window_);
    MPI_Barrier(group);
  }
  ~MpiWindow() override {
    if (is_failing()) return;
    MPI_Win_unlock_all(window_);
    MPI_Win_free(&window_);
  }
  MpiWindow(const MpiWindow&) = delete;
  MpiWindow& operator=(const MpiWindow&) = delete;

  const char* memory() const override { return base_ + start_; }

  void put(int rank, std::size_t offset, const void* data, std::size_t bytes, int signal,
           std::uint64_t value) override {
    MPI_Put(data, count_of(bytes), MPI_BYTE, rank, static_cast<MPI_Aint>(start_ + offset), count_of(bytes),
            MPI_BYTE, window_);
    MPI_Win_flush(rank, window_);
    MPI_Accumulate(&value, 1, MPI_UINT64_T, rank, place_of(signal), 1, MPI_UINT64_T, MPI_REPLACE, window_);
    MPI_Win_flush(rank, window_);
  }

  std::uint64_t signal(int index) override {
    std::uint64_t value = 0;
    MPI_Fetch_and_op(nullptr, &value, MPI_UINT64_T, rank_, place_of(index), MPI_NO_OP, window_);
    MPI_Win_flush(rank_, window_);
    MPI_Win_sync(window_);
    return value;
  }

 private:
  static MPI_Aint place_of(int signal) { return signal * static_cast<MPI_Aint>(sizeof(std::uint64_t)); }

  int rank_;
  std::size_t start_;  // offset of the data, after the signals
  char* base_ = nullptr;
  MPI_Win window_ = MPI_WIN_NULL;
};

class MpiPeers final : public Peers {
 public:
  explicit MpiPeers(MPI_Comm group) : group_(group) {
    MPI_Comm_rank(group, &rank_);
    MPI_Comm_size(group, &size_);
  }
  ~MpiPeers() override {
    if (!is_failing()) MPI_Comm_free(&group_);
  }
  MpiPeers(const MpiPeers&) = delete;
  MpiPeers& operator=(const MpiPeers&) = delete;

  int rank() const override { return rank_; }
  int size() const override { return size_; }

  std::unique_ptr<Peers> split(int colour) override {
    MPI_Comm part = MPI_COMM_NULL;
    MPI_Comm_split(group_, colour, rank_, &part);
    return std::make_unique<MpiPeers>(part);
  }
  std::unique_ptr<Peers> on_this_host() override {
    MPI_Comm part = MPI_COMM_NULL;
    MPI_Comm_split_type(group_, MPI_COMM_TYPE_SHARED, rank_, MPI_INFO_NULL, &part);
    return std::make_unique<MpiPeers>(part);
  }
  std::unique_ptr<Window> open_window(std::size_t bytes) override {
    return std::make_unique<MpiWindow>(group_, rank_, size_, bytes);
  }

  void all_gather(const void* own, void* all, std::size_t bytes) override {
    MPI_Allgather(own, count_of(bytes), MPI_BYTE, all, count_of(bytes), MPI_BYTE, group_);
  }

  // MPI_Alltoallv would limit the offsets to 2 GiB.
  void all_to_all(const void* from, std::span<const Extent> sent, void* to,
                  std::span<const Extent> received) override {
    std::vector<MPI_Request> requests(2 * sent.size(), MPI_REQUEST_NULL);
    for (int rank = 0; rank < size_; ++rank) {
      if (const auto [offset, bytes] = received[rank]; bytes > 0)
        MPI_Irecv(static_cast<char*>(to) + offset, count_of(bytes), MPI_BYTE, rank, kData, group_,
                  &requests[rank]);
    }
    for (int rank = 0; rank < size_; ++rank) {
      if (const auto [offset, bytes] = sent[rank]; bytes > 0)
        MPI_Isend(static_cast<const char*>(from) + offset, count_of(bytes), MPI_BYTE, rank, kData, group_,
                  &requests[size_ + rank]);
    }
    MPI_Waitall(2 * size_, requests.data(), MPI_STATUSES_IGNORE);
  }

  void send(int rank, std::string_view message) override {
    MPI_Send(message.data(), count_of(message.size()), MPI_BYTE, rank, kMessage, group_);
  }

  std::string receive(int rank) override {
    constexpr std::chrono::milliseconds kSpinTime{20};  // after this, an idle rank sleeps between polls
    const auto start = std::chrono::steady_clock::now();
    MPI_Status status;
    for (int found = 0; MPI_Iprobe(rank, kMessage, group_, &found, &status), found == 0;) {
      if (std::chrono::steady_clock::now() - start > kSpinTime)
        std::this_thread::sleep_for(std::chrono::microseconds(300));
    }
    int bytes = 0;
    MPI_Get_count(&status, MPI_BYTE, &bytes);
    std::string message(bytes, 0);
    MPI_Recv(message.data(), bytes, MPI_BYTE, rank, kMessage, group_, MPI_STATUS_IGNORE);
    return message;
  }

 private:
  MPI_Comm group_;
  int rank_ = 0;
  int size_ = 0;
};

}  // namespace
}  // namespace forerun

extern "C" forerun::Peers* forerun_join_launch() {
  int is_ready = 0;
  MPI_Initialized(&is_ready);
  if (is_ready == 0) {
    MPI_Init_thread(nullptr, nullptr, MPI_THREAD_SERIALIZED, &is_ready);
    std::atexit([] {
      if (!forerun::is_failing()) MPI_Finalize();
    });
  }
  MPI_Comm all = MPI_COMM_NULL;
  MPI_Comm_dup(MPI_COMM_WORLD, &all);
  return new forerun::MpiPeers(all);
}
