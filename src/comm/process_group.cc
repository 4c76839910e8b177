#include "comm/process_group.h"

#include <algorithm>
#include <utility>

#include "backend/downloader.h"

namespace forerun {
namespace {

// Up to this many rows, all-reduce is an all-gather and a local sum. With more it is a reduce-scatter and an
// all-gather, which takes two steps but moves each addend only once.
constexpr int kFewRows = 32;

// Stages collectives through host memory, for ranks that share a GPU, which NCCL refuses.
class StagedLink final : public Link {
 public:
  StagedLink(Backend& backend, Peers& peers) : backend_(backend), peers_(peers), out_(backend) {}

  void all_gather(const void* own, void* all, std::size_t bytes) override {
    in_.resize(bytes * peers_.size());
    peers_.all_gather(out_.fetch(own, bytes), in_.data(), bytes);
    backend_.upload(all, in_.data(), in_.size());
  }

  void all_to_all(const void* from, std::span<const Extent> sent, void* to,
                  std::span<const Extent> received) override {
    in_.resize(end_of(received));
    peers_.all_to_all(out_.fetch(from, end_of(sent)), sent, in_.data(), received);
    for (const auto& [offset, bytes] : received)
      backend_.upload(static_cast<char*>(to) + offset, in_.data() + offset, bytes);
  }

 private:
  static std::size_t end_of(std::span<const Extent> extents) {
    std::size_t end = 0;
    for (const auto& [offset, bytes] : extents) end = std::max(end, offset + bytes);
    return end;
  }

  Backend& backend_;
  Peers& peers_;
  Downloader out_;
  std::vector<char> in_;
};

std::vector<Extent> extents_of(Matrix matrix, const std::vector<ProcessGroup::Rows>& parts) {
  std::vector<Extent> extents;
  extents.reserve(parts.size());
  for (const auto& [first, count] : parts) {
    FORERUN_CHECK(first + count <= matrix.rows);
    extents.push_back({first * matrix.row_bytes(), count * matrix.row_bytes()});
  }
  return extents;
}

}  // namespace

AllReduceScratch::AllReduceScratch(Arena& arena, int max_rows, int cols, int ranks)
    : part(arena.matrix(DType::kF32, max_rows + ranks, cols)),
      inbox(arena.matrix(DType::kF32, std::max(part.rows, kFewRows * ranks), cols)) {}

ProcessGroup::ProcessGroup(Backend& backend, std::unique_ptr<Peers> peers, bool is_direct)
    : backend_(backend), peers_(std::move(peers)) {
  if (is_direct) device_link_ = backend.link(rank(), size(), *peers_);
  if (!device_link_ && !backend.traits().host_visible_memory)
    device_link_ = std::make_unique<StagedLink>(backend, *peers_);
}

Matrix ProcessGroup::all_gather(Matrix own, Matrix all) const {
  FORERUN_CHECK(own.stride == all.stride && own.rows * size() <= all.rows);
  link().all_gather(own.data, all.data, own.rows * own.row_bytes());
  return all.first(own.rows * size());
}

void ProcessGroup::all_to_all(Matrix from, const std::vector<Rows>& sent, Matrix to,
                              const std::vector<Rows>& received) const {
  link().all_to_all(from.data, extents_of(from, sent), to.data, extents_of(to, received));
}

std::vector<ProcessGroup::Rows> ProcessGroup::slabs(int rows) const {
  std::vector<Rows> parts(size());
  for (int i = 0; i < size(); ++i) parts[i] = {i * rows, rows};
  return parts;
}

void ProcessGroup::shift(Matrix sent, Matrix received) const {
  std::vector<Rows> to(size());
  std::vector<Rows> from(size());
  to[(rank() + 1) % size()].count = sent.rows;
  from[(rank() + size() - 1) % size()].count = received.rows;
  if (sent.rows + received.rows > 0) all_to_all(sent, to, received, from);
}

void ProcessGroup::broadcast(void* data, std::size_t bytes) const {
  std::vector<Extent> sent(size());
  std::vector<Extent> received(size());
  for (int other = 1; other < size() && rank() == 0; ++other) sent[other].bytes = bytes;
  if (rank() > 0) received[0].bytes = bytes;
  link().all_to_all(data, sent, data, received);
}

void ProcessGroup::all_reduce(const AllReduceScratch& memory, Matrix out, Write write) const {
  const auto add = [&](int parts, Matrix sum, bool adds) {
    backend_.enqueue(SumPartsOp{memory.inbox, parts, sum.rows, {}, sum, adds});
  };
  if (out.rows <= kFewRows) {
    all_gather(memory.part.first(out.rows), memory.inbox);
    return add(size(), out, write == Write::kAdd);
  }
  const Matrix own = memory.part.first(ceil_div(out.rows, size()));
  all_to_all(memory.part, slabs(own.rows), memory.inbox, slabs(own.rows));
  add(size(), own, false);
  all_gather(own, memory.inbox);
  add(1, out, write == Write::kAdd);
}

}  // namespace forerun
