#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "backend/link.h"

namespace forerun {

// Memory that other ranks write without this one's help, with two signals for each of them.
class Window {
 public:
  virtual ~Window() = default;

  virtual const char* memory() const = 0;
  // Writes to another's memory, and once that has arrived sets one of its signals.
  virtual void put(int rank, std::size_t offset, const void* data, std::size_t bytes, int signal,
                   std::uint64_t value) = 0;
  virtual std::uint64_t signal(int index) = 0;  // 0 at first
};

// A group of processes, and a link between their hosts' memory.
class Peers : public Link {
 public:
  virtual int rank() const = 0;
  virtual int size() const = 0;

  // Those that give the same colour, and those on this host, in the order that they have here.
  virtual std::unique_ptr<Peers> split(int colour) = 0;
  virtual std::unique_ptr<Peers> on_this_host() = 0;
  virtual std::unique_ptr<Window> open_window(std::size_t bytes) = 0;

  virtual void send(int rank, std::string_view message) = 0;
  virtual std::string receive(int rank) = 0;  // a long wait takes little of a core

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

// All the processes of the launch. It loads the module with MPI, which no other run needs.
std::unique_ptr<Peers> join_launch();

}  // namespace forerun
