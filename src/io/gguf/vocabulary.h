#pragma once

#include <string>

#include "io/gguf/file.h"

// Converts a GGUF file's tokenizer metadata into the equivalent Hugging Face files.
namespace forerun::gguf {

bool has_tokenizer(const File& file);

// Returns tokenizer.json as text, since its tables would take ten times the memory as JSON values.
std::string tokenizer_of(const File& file);

// tokenizer_config.json: the special tokens and the chat templates.
Json tokenizer_config_of(const File& file);

// generation_config.json: the EOS tokens and the recommended sampling settings.
Json generation_config_of(const File& file);

}  // namespace forerun::gguf
