#pragma once

#include <string>
#include <vector>

#include "forerun/token.h"
#include "text/bpe/decode_steps.h"
#include "text/tokenizer.h"

namespace forerun {

// Turns tokens into text as they arrive. Every string that it returns is valid UTF-8: invalid bytes become
// U+FFFD. It may outlive its tokenizer.
class Detokenizer {
 public:
  // With `continues_text` the tokens follow an earlier text, so a leading space is kept.
  Detokenizer(const Tokenizer& tokenizer, bool continues_text);

  // Returns the new text that no later token can change. Unknown ids add nothing. Special tokens add their
  // text only if `keep_special` is set.
  std::string push(Token token, bool keep_special = false);

  // Previews what flush() would return now: all of it, or about its last `bytes` bytes. Empty if the bytes
  // held back are not yet valid UTF-8.
  std::string peek(std::size_t bytes) const;

  // Ends the text and returns what was held back.
  std::string flush();

 private:
  Tokenizer tokenizer_;
  std::vector<bpe::DecodeStepPtr> steps_;
};

}  // namespace forerun
