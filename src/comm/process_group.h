#pragma once

#include <memory>
#include <vector>

#include "backend/arena.h"
#include "comm/peers.h"

namespace forerun {

// For ProcessGroup::all_reduce().
struct AllReduceScratch {
  AllReduceScratch() = default;
  AllReduceScratch(Arena& arena, int max_rows, int cols, int ranks);

  Matrix part;  // this rank's addend
  Matrix inbox;
};

// Ranks that exchange rows in their back ends' memory.
class ProcessGroup {
 public:
  // With `is_direct`, the devices talk to each other if they can; else the rows pass through the hosts.
  ProcessGroup(Backend& backend, std::unique_ptr<Peers> peers, bool is_direct);

  int rank() const { return peers_->rank(); }
  int size() const { return peers_->size(); }
  Peers& peers() const { return *peers_; }

  // Returns the rows of `all` that then hold everyone's, in the order of the ranks. The strides are the same.
  Matrix all_gather(Matrix own, Matrix all) const;

  // Rank i gets sent[i].count rows from sent[i].first on, and its own arrive as received[i] says.
  struct Rows {
    int first;
    int count;
  };
  void all_to_all(Matrix from, const std::vector<Rows>& sent, Matrix to,
                  const std::vector<Rows>& received) const;
  std::vector<Rows> slabs(int rows) const;  // of equal size, side by side

  // The ranks' memory.part, added in their order.
  void all_reduce(const AllReduceScratch& memory, Matrix out, Write write) const;

 private:
  Link& link() const { return device_link_ ? *device_link_ : *peers_; }

  Backend& backend_;
  std::unique_ptr<Peers> peers_;
  std::unique_ptr<Link> device_link_;  // null where the back end's memory is the host's
};

}  // namespace forerun
