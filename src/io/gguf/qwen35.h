#pragma once

#include "io/gguf/architectures.h"

// What Qwen4 takes from Qwen3.5.
namespace forerun::gguf {

void add_qwen35_moe(const File& file, const Fields& own, Json& config);
Layout qwen35_layout(const Json& config, const std::string& name);
Modules qwen35_modules();

}  // namespace forerun::gguf
