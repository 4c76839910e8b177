#pragma once

#include <filesystem>
#include <map>
#include <string>

namespace forerun {

// "eos_token" -> "<|im_end|>" and so on, from tokenizer_config.json and special_tokens_map.json.
// Tokens that are null are left out. Empty when neither file exists.
std::map<std::string, std::string> read_special_tokens(const std::filesystem::path& model_folder);

}  // namespace forerun
