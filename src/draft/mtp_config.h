#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "draft/eagle_config.h"

// A multi-token prediction layer runs as an EAGLE drafter that norms its two inputs and its output.
namespace forerun {

struct OwnMtp {
  std::string prefix;  // of its tensors, among the target's
  EagleConfig config;
};

// The first such layer in a model's own files, in DeepSeek's layout, Qwen's or MiMo's.
std::optional<OwnMtp> find_own_mtp(const ModelConfig& target, const Tensors& tensors);

// Of a drafter that `speculators` saved.
EagleConfig read_mtp_config(const Json& config, const std::string& source, const ModelConfig& target);

}  // namespace forerun
