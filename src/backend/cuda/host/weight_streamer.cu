#include "backend/cuda/host/weight_streamer.cuh"

#include <algorithm>

namespace forerun::cuda {

WeightStreamer::WeightStreamer(Stream& stream) : stream_(stream) {
  check(cudaStreamCreateWithFlags(&copies_, cudaStreamNonBlocking), "to create a stream");
  for (Buffer& buffer : buffers_) {
    for (cudaEvent_t* event : {&buffer.filled, &buffer.read})
      check(cudaEventCreateWithFlags(event, cudaEventDisableTiming), "to create an event");
  }
}

WeightStreamer::~WeightStreamer() {
  finish();
  for (const Buffer& buffer : buffers_) {
    for (cudaEvent_t event : {buffer.filled, buffer.read}) cudaEventDestroy(event);
  }
  cudaStreamDestroy(copies_);
}

// The buffers together keep the link busy during a layer's attention, and a piece's matmul fills the GPU.
std::size_t WeightStreamer::bytes_for(std::size_t group_bytes, int groups) {
  constexpr std::size_t kPieceBytes = 96 << 20;
  return kBuffers * std::clamp(kPieceBytes, group_bytes, groups * group_bytes);
}

void WeightStreamer::make_room_for(const HostWeight& weight) {
  const std::size_t bytes = bytes_for(weight.group_bytes(), weight.groups) / kBuffers;
  if (bytes <= buffer_bytes_) return;
  discard();
  finish();
  for (Buffer& buffer : buffers_) {
    buffer.memory.reset();
    buffer.memory = allocate_device(bytes);
  }
  buffer_bytes_ = bytes;
}

void WeightStreamer::copy_piece(const HostWeight& weight, int first) {
  const auto most =
      static_cast<int>(std::min<std::size_t>(buffer_bytes_ / weight.group_bytes(), weight.groups));
  const int end = std::min(first + ceil_div(weight.groups, ceil_div(weight.groups, most)), weight.groups);
  const Buffer& buffer = buffers_[copied_++ % kBuffers];
  check(cudaStreamWaitEvent(copies_, buffer.read), "to order two streams");
  ahead_.push_back({&weight, first, end, &buffer, weight.stage(first, end, buffer.memory.get(), copies_)});
  check(cudaEventRecord(buffer.filled, copies_), "to record an event");
}

void WeightStreamer::multiply(std::span<HostWeight* const> weights, CodedProduct product) {
  const HostWeight& own = *weights[0];
  stream_.make_current();
  if (ahead_.empty() || ahead_.front().weight != &own) {
    discard();
    copy_piece(own, 0);
  }
  const auto copy_ahead = [&] {
    const Piece& last = ahead_.back();
    if (last.end < last.weight->groups) return copy_piece(*last.weight, last.end);
    // Experts and dense weights are streamed from different numbers of rows on, so one predicts only its
    // kind.
    const auto next = std::find_if(std::ranges::find(weights, last.weight) + 1, weights.end(),
                                   [&](auto* other) { return (other->groups > 1) == (own.groups > 1); });
    if (next != weights.end()) copy_piece(**next, 0);
  };
  for (product.end_group = 0; product.end_group < own.groups;) {
    for (std::size_t count = ahead_.size(); count < kBuffers; ++count) copy_ahead();
    const Piece& piece = ahead_.front();
    product.first_group = piece.first;
    product.end_group = piece.end;
    product.staged = piece.words;
    stream_.enter(Part::kBetween);
    check(cudaStreamWaitEvent(stream_.handle(), piece.buffer->filled), "to order two streams");
    multiply_coded(stream_, product);
    check(cudaEventRecord(piece.buffer->read, stream_.handle()), "to record an event");
    if (ahead_.size() == kBuffers) copy_ahead();
    ahead_.pop_front();
  }
}

}  // namespace forerun::cuda
