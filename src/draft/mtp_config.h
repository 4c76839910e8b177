#pragma once

#include "draft/eagle_config.h"

namespace forerun {

struct OwnMtp {
  std::string prefix;  // of its tensors, among the target's
  EagleConfig config;
};

// The first multi-token prediction (MTP) layer in a model's own files.
std::optional<OwnMtp> find_own_mtp(const DecoderSpec& target, const Tensors& tensors);

// Reads the config of an MTP drafter that `speculators` saved.
EagleConfig read_mtp_config(const Json& config, const std::string& source, const Tensors& tensors,
                            const DecoderSpec& target);

}  // namespace forerun
