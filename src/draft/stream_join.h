#pragma once

#include "draft/eagle_config.h"

namespace forerun {

// The input of an MTP layer whose residual has several streams. Each stream becomes a projection of its
// normed self, plus a projection of the normed embedding.
class StreamJoin {
 public:
  StreamJoin(const Builder& b, const DecoderConfig& c, const MtpConfig& mtp)
      : token_norm_(b / mtp.names.token_norm, c.norm),
        token_projection_(b, mtp.names.projection, c.hidden, c.hidden),
        state_norm_(b / mtp.names.state_norm, state_norm_of(c, mtp.norms_all_streams)),
        state_projection_(b, mtp.names.state_projection, c.hidden, c.hidden),
        buffers_(b.scratch("stream join", [c](const ScratchAllocator& a) {
          return Buffers{a.f32(c.hidden), a.activations(c.hidden, c.streams), a.f32(c.hidden, c.streams)};
        })) {}

  void operator()(const Forward& f, Matrix embedded, Matrix streams) const {
    const Buffers& buffers = f[buffers_];
    const Matrix stacked = buffers.stacked.first(streams.rows * (streams.cols / embedded.cols));
    const Matrix token = token_projection_(f, token_norm_.deferred(f, embedded), buffers.token);
    state_norm_(f, streams, streams);
    f.enqueue(StackStreamsOp{streams, stacked});
    f.enqueue(FillStreamsOp{token, streams, state_projection_(f, stacked, buffers.projected)});
  }

 private:
  struct Buffers {
    Matrix token;
    Matrix stacked, projected;  // a row for each stream
  };

  static GroupNormConfig state_norm_of(const DecoderConfig& c, bool spans_streams) {
    const NormConfig all{c.residual_width(), c.norm.epsilon, c.norm.offset};
    if (spans_streams) return {all};
    return {.norm = all,
            .groups = c.streams,
            .stored = [hidden = c.hidden](int i) { return i % hidden; },
            .stored_size = c.hidden};
  }

  RmsNorm token_norm_;
  Linear token_projection_;
  GroupRmsNorm state_norm_;
  Linear state_projection_;
  Scratch<Buffers> buffers_;
};

}  // namespace forerun
