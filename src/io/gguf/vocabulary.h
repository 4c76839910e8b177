#pragma once

#include <string>

#include "io/gguf/file.h"

// What a GGUF file says about text, as the files of a Hugging Face model would say it.
namespace forerun::gguf {

bool has_tokenizer(const File& file);

// As text, since a JSON value of its tables would take ten times the memory.
std::string tokenizer_of(const File& file);

// The special tokens and the chat templates.
Json tokenizer_config_of(const File& file);

// The end tokens and the recommended sampling.
Json generation_config_of(const File& file);

}  // namespace forerun::gguf
