#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "backend/link.h"

namespace forerun {

// Memory for one-sided communication (an MPI window): other ranks write to it without this rank's help. It
// has two signals for each rank.
class Window {
 public:
  virtual ~Window() = default;

  virtual const char* memory() const = 0;
  // Writes to the window of `rank`, and sets one of its signals once the data has arrived.
  virtual void put(int rank, std::size_t offset, const void* data, std::size_t bytes, int signal,
                   std::uint64_t value) = 0;
  virtual std::uint64_t signal(int index) = 0;  // 0 at first
};

// A group of processes, like an MPI communicator, with collectives on host memory.
class Peers : public Link {
 public:
  virtual int rank() const = 0;
  virtual int size() const = 0;

  // Subgroups: the ranks that pass the same colour, and the ranks on this host. Both keep rank order.
  virtual std::unique_ptr<Peers> split(int colour) = 0;
  virtual std::unique_ptr<Peers> on_this_host() = 0;
  virtual std::unique_ptr<Window> open_window(std::size_t bytes) = 0;

  virtual void send(int rank, std::string_view message) = 0;
  virtual std::string receive(int rank) = 0;  // blocks, and uses little CPU in a long wait

  template <class T>
  std::vector<T> gather(const T& own) {
    std::vector<T> all(size());
    all_gather(&own, all.data(), sizeof own);
    return all;
  }
};

// What mpirun, or a launcher like it, has told this process.
struct Launched {
  int rank = 0;
  int size = 0;  // 0 without a launcher
};
Launched launched();

// Returns all processes of the launch. Loads the MPI module, which a run without a launcher never needs.
std::unique_ptr<Peers> join_launch();

}  // namespace forerun
