#pragma once

#include <map>
#include <string>

#include "io/model_files.h"

namespace forerun {

// "eos_token" -> "<|im_end|>" and so on, from tokenizer_config.json and special_tokens_map.json.
// Tokens that are null are left out. Empty when neither file exists.
std::map<std::string, std::string> read_special_tokens(const ModelFiles& files);

}  // namespace forerun
