#pragma once

#include <vector>

#include "forerun/token.h"
#include "text/bpe/spec.h"

namespace forerun::bpe {

// The "post_processor" of tokenizer.json, reduced to the tokens, such as BOS, that go around a single text.
struct PostProcessor {
  PostProcessor(const Spec& spec, int vocabulary_size);

  std::vector<Token> before;
  std::vector<Token> after;
};

}  // namespace forerun::bpe
