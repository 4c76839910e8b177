#pragma once

#include <vector>

#include "forerun/token.h"

namespace forerun {

// The tokens, such as BOS or [CLS], that a tokenizer puts around a text.
struct TemplateTokens {
  std::vector<Token> before;
  std::vector<Token> after;

  // A pair of texts has the same tokens around it, and these between the two.
  bool has_pairs = false;
  std::vector<Token> between;
  int second_type = 0;  // the token type of the second text and what follows it; all else has type 0
};

}  // namespace forerun
