#pragma once

#include <optional>

#include "layers/linear.h"
#include "layers/rms_norm.h"

namespace forerun {

// The down projections of a latent attention, as one matmul: to the low-rank vector of the queries, if the
// model has one, and to the vector that is cached.
class MlaLatents {
 public:
  struct Names {
    const char* query;
    const char* query_norm;
    const char* keys;
  };

  // `query` is the norm of the queries' vector, whose size may be 0.
  MlaLatents(const Builder& b, const Names& names, int hidden, const NormConfig& query, int key_width)
      : query_rank_(query.size),
        key_width_(key_width),
        down_(b, parts(names), hidden, {.has_separable_parts = true}),
        latents_(b.f32("latents", first_key() + key_width)) {
    if (query_rank_ > 0) query_norm_.emplace(b / names.query_norm, query, "query latent");
  }

  // Runs the matmul, and returns the keys' vectors before their norm.
  Matrix project(const Forward& f, const LinearInput& in) const {
    return down_(f, in, f[latents_]).columns(first_key(), key_width_);
  }
  // After project(): the input of the queries' projection.
  LinearInput query_input(const Forward& f, Matrix in) const {
    if (!query_norm_) return in;
    return query_norm_->deferred(f, f[latents_].first(in.rows).columns(0, query_rank_));
  }

 private:
  int first_key() const { return round_up(query_rank_, kStrideUnit); }
  std::vector<LinearPart> parts(const Names& names) const {
    if (query_rank_ == 0) return {{names.keys, key_width_}};
    return {{names.query, query_rank_}, {names.keys, key_width_}};
  }

  int query_rank_;
  int key_width_;
  Linear down_;
  Scratch<Matrix> latents_;
  std::optional<RmsNorm> query_norm_;
};

}  // namespace forerun
