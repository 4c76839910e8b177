#pragma once

#include <memory>
#include <string>

#include "io/hub.h"

// The hub-backed Sources. Each knows which files of a repository it needs.
namespace forerun {

std::unique_ptr<Source> safetensors_in(HubRepo& repo, Hub::Weights weights);
std::unique_ptr<Source> gguf_in(HubRepo& repo, const std::string& quant, Hub::Weights weights);
std::unique_ptr<Source> files_in(HubRepo& repo, const std::string& config, const std::string& weights);

}  // namespace forerun
