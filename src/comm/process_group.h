#pragma once

#include <memory>
#include <vector>

#include "backend/arena.h"
#include "comm/peers.h"

namespace forerun {

struct AllReduceScratch {
  AllReduceScratch() = default;
  AllReduceScratch(Arena& arena, int max_rows, int cols, int ranks);

  Matrix part;  // this rank's addend
  Matrix inbox;
};

// Collectives on matrices in the ranks' device memory: all-gather, all-to-all and all-reduce.
class ProcessGroup {
 public:
  // With `is_direct`, devices use NCCL if they can. Otherwise rows are staged through host memory.
  ProcessGroup(Backend& backend, std::unique_ptr<Peers> peers, bool is_direct);

  int rank() const { return peers_->rank(); }
  int size() const { return peers_->size(); }
  Peers& peers() const { return *peers_; }

  // Gathers every rank's `own` into `all`, of the same stride, in rank order. Returns the filled rows.
  Matrix all_gather(Matrix own, Matrix all) const;

  // In all_to_all(), rank i gets the rows sent[i] of `from`, and its rows arrive at received[i] in `to`.
  struct Rows {
    int first;
    int count;
  };
  void all_to_all(Matrix from, const std::vector<Rows>& sent, Matrix to,
                  const std::vector<Rows>& received) const;
  std::vector<Rows> slabs(int rows) const;  // consecutive ranges of `rows` rows, one for each rank

  // Sends to the next rank, and receives from the one before. Either matrix may have no rows.
  void shift(Matrix sent, Matrix received) const;
  void broadcast(void* data, std::size_t bytes) const;  // from rank 0

  // Sums every rank's memory.part into `out`, always in rank order.
  void all_reduce(const AllReduceScratch& memory, Matrix out, Write write) const;

 private:
  Link& link() const { return device_link_ ? *device_link_ : *peers_; }

  Backend& backend_;
  std::unique_ptr<Peers> peers_;
  std::unique_ptr<Link> device_link_;  // null where the back end's memory is the host's
};

}  // namespace forerun
