#pragma once

#include "io/model_files.h"
#include "text/bpe/tokenizer_file.h"

namespace forerun::bpe {

inline constexpr const char* kTiktokenFile = "tiktoken.model";

// Reads Kimi's tiktoken.model, and the special tokens in its tokenizer_config.json, as the equivalent
// tokenizer.json. Refuses damaged files and other tokenizer classes, with an error that names the file.
TokenizerFile read_tiktoken_file(const ModelFiles& files);

}  // namespace forerun::bpe
