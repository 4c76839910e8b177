#pragma once

#include <string>

#include "io/fields.h"

namespace forerun::gguf {

// What a tokenizer does around its vocabulary. A GGUF file has only a name for that.
struct Pipeline {
  std::string steps;  // the normalizer, pre_tokenizer and decoder, as members of a tokenizer.json
  bool is_sentencepiece;
  bool prefers_whole_words;
  bool adds_bos;           // unless the file says otherwise
  bool has_merges = true;  // or else scores, which imply them
  bool needs_bos = false;  // whatever the file says
};

Pipeline pipeline_of(const Fields& metadata);

}  // namespace forerun::gguf
