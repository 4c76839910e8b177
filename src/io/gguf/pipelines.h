#pragma once

#include <string>

#include "io/fields.h"

namespace forerun::gguf {

// A tokenizer's steps apart from its vocabulary. GGUF stores only a name for them, such as "llama-bpe".
struct Pipeline {
  std::string steps;  // the normalizer, pre_tokenizer and decoder, as members of a tokenizer.json
  bool is_sentencepiece;
  bool ignores_merges;        // a word that is in the vocabulary becomes one token
  bool adds_bos;              // unless the file says otherwise
  bool has_merges = true;     // if false, the BPE merges are derived from the tokens' scores
  bool needs_bos = false;     // add BOS whatever the file says
  bool merges_by_id = false;  // as tiktoken does, in place of the listed merges
};

Pipeline pipeline_of(const Fields& metadata);

// The pipeline that "kimi-k2" names. Kimi's tiktoken.model does not store it either.
Pipeline kimi_pipeline();

}  // namespace forerun::gguf
