#include "layers/expert_dispatcher.h"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <thread>

#include "base/stopwatch.h"

namespace forerun {
namespace {

// Runs one MoE layer's dispatch and combine. Ranks that have the same rows, as under tensor parallelism, each
// dispatch a slice of them.
class ExpertDispatcher : DispatchPass {
 public:
  ExpertDispatcher(const DispatchPass& pass, Exchange exchange)
      : DispatchPass(pass),
        all_(ranks.experts()),
        batch_group_(ranks.batch_group(is_split)),
        slab_rows_(ranks.pass().slice_rows),
        first_(std::min(batch_group_.rank() * slab_rows_, normed.rows)),
        slice_(normed.from(first_).first(std::min(slab_rows_, normed.rows - first_))),
        row_indices_{buffers.row_indices.data, exchange == Exchange::kAllGather ? 1 : all_.size()} {}

  void pack() const {
    const DeviceTable<ExpertChoice> choices =
        slice_.rows > 0 ? route(first_, slice_.rows) : DeviceTable<ExpertChoice>{nullptr, routing.top_k};
    const DispatchLayoutOp layout{choices, slice_.rows, routing.experts / row_indices_.width, row_indices_,
                                  buffers.counts};
    backend.enqueue(layout);
    backend.enqueue(DispatchPackOp{slice_, layout, slab_rows_, buffers.sent, ChoiceRows::in(buffers.sent)});
  }

  // The all-gather and low-latency exchanges move whole slabs, so no count leaves the device.
  void by_whole_slabs(bool all_gathers) const {
    const std::vector<ProcessGroup::Rows> slabs = all_.slabs(slab_rows_);
    if (all_gathers) {
      all_.all_gather(buffers.sent.first(slab_rows_), buffers.received);
    } else {
      all_.all_to_all(buffers.sent, slabs, buffers.received, slabs);
    }
    serve(all_.size() * slab_rows_);
    all_.all_to_all(buffers.served, slabs, buffers.returned, slabs);
  }

  void by_all_to_all() const {
    const std::span counts = ranks.fetch(buffers.counts);
    std::vector<int> all_counts(counts.size() * counts.size());
    all_.peers().all_gather(counts.data(), all_counts.data(), sizeof(int) * counts.size());
    std::vector<ProcessGroup::Rows> sent = all_.slabs(slab_rows_);
    std::vector<ProcessGroup::Rows> received;
    int rows = 0;
    for (int rank = 0; rank < all_.size(); ++rank) {
      sent[rank].count = counts[rank];
      received.push_back({rows, all_counts[rank * all_.size() + all_.rank()]});
      rows += received.back().count;
    }
    all_.all_to_all(buffers.sent, sent, buffers.received, received);
    serve(rows);
    all_.all_to_all(buffers.served, received, buffers.returned, sent);
  }

  // Each rank writes into the others' memory, and runs its experts on the slabs that arrive. Even empty slabs
  // and answers are signalled and awaited, so nothing is overwritten before it is read.
  void by_fused_writes() const {
    const Mailbox mail{
        ranks.mailboxes(slab_rows_ * std::max(buffers.sent.row_bytes(), buffers.served.row_bytes()))};
    const std::span counts = ranks.fetch(buffers.counts);
    std::vector<int> waiting(all_.size());
    std::iota(waiting.begin(), waiting.end(), 0);
    for (const int rank : waiting)
      mail.post(rank, all_.rank(), buffers.sent.from(rank * slab_rows_).first(counts[rank]));
    while (!waiting.empty()) serve_arrivals(mail, waiting);
    for (int rank = 0; rank < all_.size(); ++rank) {
      while (!mail.take(all_.size() + rank, buffers.returned.from(rank * slab_rows_)))
        std::this_thread::yield();
    }
  }

  void add_results() const {
    const bool is_alone = batch_group_.size() == 1;
    const Matrix sum = is_alone ? residual : all_reduce.part.first(slice_.rows);
    if (slice_.rows > 0)
      backend.enqueue(SumPartsOp{buffers.returned, all_.size(), slab_rows_, row_indices_, sum, is_alone});
    if (is_alone || residual.rows == 0) return;
    const Matrix slices = batch_group_.all_gather(all_reduce.part.first(slab_rows_), buffers.served);
    backend.enqueue(SumPartsOp{slices, 1, 0, {}, residual, true});
  }

 private:
  struct Mailbox : Ranks::Mailboxes {
    void post(int rank, int slot, Matrix rows) const {
      window.put(rank, slot * slot_bytes, rows.data, rows.rows * rows.row_bytes(), slot,
                 std::uint64_t{turn} << 32 | rows.rows);
    }
    // Copies a slot's rows and returns their number, if they have come.
    std::optional<int> take(int slot, Matrix to) const {
      const std::uint64_t signal = window.signal(slot);
      if (signal >> 32 != turn) return std::nullopt;
      const auto rows = static_cast<int>(signal & 0xffffffff);
      std::memcpy(to.data, window.memory() + slot * slot_bytes, rows * to.row_bytes());
      return rows;
    }
  };

  // Slabs that run together read each expert's weights once, so the first waits briefly for more.
  void serve_arrivals(const Mailbox& mail, std::vector<int>& waiting) const {
    constexpr double kMaxWaitSeconds = 200e-6;
    std::vector<std::pair<int, ProcessGroup::Rows>> arrivals;
    int rows = 0;
    for (Stopwatch since_first;
         !waiting.empty() && (arrivals.empty() || since_first.seconds() < kMaxWaitSeconds);) {
      if (arrivals.empty()) since_first = {};
      std::erase_if(waiting, [&](int rank) {
        const std::optional<int> count = mail.take(rank, buffers.received.from(rows));
        if (count) arrivals.push_back({rank, {std::exchange(rows, rows + *count), *count}});
        return count.has_value();
      });
      if (!waiting.empty()) std::this_thread::yield();
    }
    serve(rows);
    for (const auto& [rank, own] : arrivals)
      mail.post(rank, all_.size() + all_.rank(), buffers.served.from(own.first).first(own.count));
  }

  void serve(int rows) const {
    run_experts(buffers.received.first(rows), ChoiceRows::in(buffers.received), buffers.served.first(rows));
  }

  const ProcessGroup& all_;
  const ProcessGroup& batch_group_;
  int slab_rows_;
  int first_;
  Matrix slice_;  // the rows of `normed` that this rank dispatches
  DeviceTable<int> row_indices_;
};

}  // namespace

DispatchBuffers::DispatchBuffers(Arena& arena, DType activations, const RankLayout& layout, int max_rows,
                                 int hidden, int top_k) {
  const int rows = layout.ranks() * ceil_div(max_rows, layout.tp);
  const int width =
      round_up(hidden, kStrideUnit) + static_cast<int>(top_k * sizeof(ExpertChoice) / size_of(activations));
  sent = arena.matrix(activations, rows, width).columns(0, hidden);
  received = arena.matrix(activations, rows, width).columns(0, hidden);
  served = arena.matrix(DType::kF32, rows, hidden);
  returned = arena.matrix(DType::kF32, rows, hidden);
  row_indices = arena.table<int>(rows / layout.ranks(), layout.ranks());
  counts = arena.span<int>(layout.ranks());
}

void dispatch_and_combine(const DispatchPass& pass) {
  const Exchange exchange = pass.ranks.exchange_for(pass.routing.top_k, pass.format);
  if (exchange == Exchange::kAllGather &&
      pass.ranks.batch_group(pass.is_split).size() == pass.ranks.layout().ranks()) {
    // Every rank has every row already.
    const DeviceTable<ExpertChoice> choices = pass.route(0, pass.normed.rows);
    pass.run_experts(pass.normed,
                     {choices.data, static_cast<std::int64_t>(sizeof(ExpertChoice)) * choices.width},
                     pass.all_reduce.part.first(pass.normed.rows));
    return pass.ranks.experts().all_reduce(pass.all_reduce, pass.residual, Write::kAdd);
  }
  const ExpertDispatcher dispatcher(pass, exchange);
  dispatcher.pack();
  if (exchange == Exchange::kAllToAll) {
    dispatcher.by_all_to_all();
  } else if (exchange == Exchange::kFused) {
    dispatcher.by_fused_writes();
  } else {
    dispatcher.by_whole_slabs(exchange == Exchange::kAllGather);
  }
  dispatcher.add_results();
}

}  // namespace forerun
