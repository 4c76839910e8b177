#pragma once

#include <memory>
#include <string>
#include <vector>

#include "forerun/token.h"
#include "text/tokenizer.h"

namespace forerun {
namespace bpe {
class DecodeStep;
}

// Turns tokens into text as they arrive. Every string that it returns is valid UTF-8: bytes that are not
// become U+FFFD. It may outlive its tokenizer.
class Detokenizer {
 public:
  // With `continues_text` the tokens follow an earlier text, so a leading space is kept.
  Detokenizer(const Tokenizer& tokenizer, bool continues_text);
  Detokenizer(Detokenizer&&) noexcept;
  Detokenizer& operator=(Detokenizer&&) noexcept;
  ~Detokenizer();

  // The text that no later token can change. Ids without a token add nothing, nor do special tokens unless
  // `if_special`.
  std::string push(Token token, bool if_special = false);

  // The end of what flush() would return now: all of it, or about its last `bytes` bytes. Empty if the bytes
  // held back are not valid UTF-8 as they stand.
  std::string peek(std::size_t bytes) const;

  // Ends the text and returns what was held back.
  std::string flush();

 private:
  Tokenizer tokenizer_;
  std::vector<std::unique_ptr<bpe::DecodeStep>> steps_;
};

}  // namespace forerun
