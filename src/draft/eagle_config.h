#pragma once

#include <optional>
#include <string>
#include <vector>

#include "models/llama.h"

namespace forerun {

struct MtpNames {
  std::string token_norm;
  std::string state_norm;
  std::string projection;
  std::string final_norm;
  std::string head = "lm_head";
  // With several streams: this projects each of them, and `projection` the embedding.
  std::string state_projection;
};

// A multi-token prediction (MTP) layer runs as an EAGLE-1 drafter that norms its two inputs and its output.
struct MtpConfig {
  MtpNames names;
  std::function<std::unique_ptr<DecoderLayer>(const Builder& b)> make_layer;
  bool is_sharded = false;      // an MoE layer is split over the ranks like the target's
  bool has_targets_kv = false;  // --kv-cache-dtype applies to it too
  // With several streams, its state is all of them, before the target's output connection.
  decltype(DecoderSpec::make_output_connection) make_output_connection;
  bool norms_all_streams = false;  // the state's norm spans the streams; else they share one
};

// How an EAGLE checkpoint is wired, whichever trainer wrote it.
struct EagleConfig {
  int version = 3;          // 1 stands for EAGLE-2 as well, which has the same weights
  LlamaConfig shape;        // an MTP layer has no `layers` here
  std::string first_layer;  // the prefix of that layer's tensors
  // It reads the target's hidden states after these numbers of layers. Without `fuses_aux`, it reads only the
  // last one, after the target's final norm.
  std::vector<int> aux_layers;
  bool fuses_aux = true;
  bool fc_norm = false;
  bool norm_before_fc = false;
  bool norm_before_residual = false;
  bool norm_output = false;
  bool has_bias = false;  // in EAGLE-1's fc
  Token mask_token = -1;  // P-EAGLE's, which drafts all depths in one pass
  std::optional<MtpConfig> mtp;
  bool zeroes_first = false;  // the embedding of the row at position 0 is zeroed
  bool state_first = false;   // the input of EAGLE-1's fc has the hidden state before the token

  bool is_parallel() const { return mask_token >= 0; }
};

bool is_eagle(const Tensors& tensors);

// Configs name neither the version nor the dialect reliably, so the tensors decide. `source` names the config
// in errors.
EagleConfig read_eagle_config(const Json& config, const std::string& source, const Tensors& tensors,
                              const DecoderConfig& target, const Notify& notify);

}  // namespace forerun
