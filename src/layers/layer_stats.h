#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <vector>

#include "layers/caches.h"

namespace forerun {

struct AttentionStats {
  Heads heads;     // in MLA, one KV head as wide as the rotated part
  int window = 0;  // 0 for full attention
  KvLocation kv;
  bool owns_kv = true;  // else it reads another layer's
  bool has_qk_norm = false;
  int projected_width = 0;  // the outputs of GQA's fused QKV projection
  double rope_base = 0;
  std::optional<MlaShape> mla;
  // DeepSeek-V4: beside its window, a row attends to an entry for each `ratio` tokens. 0 without entries.
  int ratio = 0;
  double compressor_bytes = 0;  // what each token of the window keeps for those entries

  double entry_bytes() const { return ratio > 0 ? token_bytes() / ratio : 0; }  // for each token of context

  double token_bytes() const {
    if (mla) return 2.0 * mla->cell_width();
    return 2.0 * heads.kv * (heads.is_int8 ? heads.head_dim + 4 : 2 * heads.head_dim);
  }
};

// One of a decoder's layers, for the division into pipeline stages.
struct LayerFacts {
  std::int64_t parameters = 0;
  int reads_from = 0;  // it reads the KV or the selected keys of layers from this one on
};

// What sizing, scheduling and benchmarks know of a model's layers. The layers add to it as they are declared.
struct LayerStats {
  std::vector<LayerFacts> layers;
  std::vector<AttentionStats> attention;
  int recurrent_layers = 0;
  double state_bytes = 0;  // of the recurrent layers, for one request

  int moe_layers = 0;
  int experts = 0;
  int top_k = 0;
  std::int64_t expert_parameters = 0;  // of one expert in each MoE layer
  std::int64_t dense_parameters = 0;   // of all matrices but the routed experts

  std::int64_t active_parameters() const { return dense_parameters + top_k * expert_parameters; }

  bool shards_kv() const {
    return std::ranges::any_of(attention, [](const AttentionStats& layer) { return layer.kv.is_sharded; });
  }

  // The widest sliding window whose blocks are freed behind it, or 0.
  int expiring_window() const {
    int window = 0;
    for (const AttentionStats& layer : attention)
      window = std::max(window, layer.kv.expires ? layer.window : 0);
    return window;
  }

  // The KV that a decode step reads for each token of context.
  double token_bytes() const {
    double bytes = 0;
    for (const AttentionStats& layer : attention) bytes += layer.token_bytes();
    return bytes;
  }
  // token_bytes() without the layers whose KV expires, unless all do.
  double lasting_token_bytes() const {
    double bytes = 0;
    for (const AttentionStats& layer : attention)
      bytes += layer.kv.expires ? layer.entry_bytes() : layer.token_bytes();
    return bytes > 0 ? bytes : token_bytes();
  }
};

}  // namespace forerun
