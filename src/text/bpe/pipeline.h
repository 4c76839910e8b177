#pragma once

#include <algorithm>

#include "text/bpe/added_tokens.h"
#include "text/bpe/decoder.h"
#include "text/bpe/normalizer.h"
#include "text/bpe/post_processor.h"
#include "text/bpe/pre_tokenizer.h"
#include "text/bpe/tokenizer_file.h"
#include "text/bpe/word_encoder.h"

namespace forerun::bpe {

// The components of one tokenizer.json. Its "truncation" and "padding" are ignored: they only record the last
// call before the file was saved, and `transformers` resets both on every call.
struct Pipeline {
  explicit Pipeline(TokenizerFile file, bool lowers_case = false)
      : words(file),
        normalizer(file.root()["normalizer"], lowers_case),
        added(file.root()["added_tokens"], words.vocabulary(), normalizer),
        pre_tokenizer(file.root()["pre_tokenizer"]),
        template_tokens(read_post_processor(file.root()["post_processor"], size())),
        decoder(file.root()["decoder"]) {}

  int size() const { return std::max(words.vocabulary().end(), added.end()); }

  WordEncoder words;
  Normalizer normalizer;
  AddedTokens added;
  PreTokenizer pre_tokenizer;
  TemplateTokens template_tokens;
  Decoder decoder;
};

}  // namespace forerun::bpe
