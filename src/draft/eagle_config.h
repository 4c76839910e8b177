#pragma once

#include <optional>
#include <string>
#include <vector>

#include "models/config.h"
#include "checkpoint/tensors.h"

namespace forerun {

struct MtpNames {
  std::string token_norm;
  std::string state_norm;
  std::string projection;
  std::string final_norm;
  std::string head = "lm_head";
};

// How an EAGLE checkpoint is wired, whichever trainer wrote it.
struct EagleConfig {
  int version = 3;  // 1 stands for EAGLE-2 as well, which has the same weights
  ModelConfig shape;
  std::string first_layer;  // the prefix of its tensors
  // The target's streams after these numbers of layers. Without `fuses_taps`, the one tap is the target's
  // last stream, which gets the target's final norm.
  std::vector<int> taps;
  bool fuses_taps = true;
  bool norm_each_tap = false;
  bool norm_all_taps = false;
  bool norm_before_residual = false;
  bool norm_output = false;
  bool has_bias = false;  // in version 1's fc
  Token mask_token = -1;  // P-EAGLE's, which guesses all depths in one pass
  std::optional<MtpNames> mtp;
  bool zeroes_first = false;  // the embedding of the row at position 0
  bool state_first = false;   // and then the token, in the input of version 1's fc

  bool is_parallel() const { return mask_token >= 0; }
};

bool is_eagle(const Tensors& tensors);

// Configs name neither the version nor the dialect reliably, so the tensors decide. `source` names the config
// in errors.
EagleConfig read_eagle_config(const Json& config, const std::string& source, const Tensors& tensors,
                              const ModelConfig& target, const Notify& notify);

}  // namespace forerun
