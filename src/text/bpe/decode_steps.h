#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "text/bpe/metaspace.h"
#include "text/bpe/pattern.h"

namespace forerun::bpe {

// One stateful step of a streaming decoder. It maps strings to strings, all valid UTF-8: whole tokens at
// first, and fragments of one text after a Fuse or ByteLevel step.
class DecodeStep {
 public:
  using Strings = std::vector<std::string>;

  virtual ~DecodeStep() = default;

  virtual void push(std::string text, Strings& out) = 0;
  virtual void flush(Strings& /*out*/) {}
  // Previews this step's output for `in`, the text that earlier steps hold back, without changing state. If
  // this step holds back valid text itself, it adds the last `bytes` bytes of that, in whole characters.
  virtual void peek(const Strings& in, std::size_t bytes, Strings& out) const = 0;
};

using DecodeStepPtr = std::unique_ptr<DecodeStep>;

// Strips up to `start` copies of `character` from the front, and up to `stop` from the back.
struct StripRule {
  std::string character;
  int start, stop;
};

// The byte of a byte-fallback token such as <0x0A>, or nullopt for any other token.
std::optional<char> byte_of(std::string_view token);

DecodeStepPtr join_with_spaces(bool continues_text);
DecodeStepPtr decode_byte_level();
DecodeStepPtr decode_byte_fallback();
DecodeStepPtr decode_metaspace(const Metaspace& metaspace, bool continues_text);
DecodeStepPtr decode_word_piece(const std::string& prefix, bool cleans_up, bool continues_text);
DecodeStepPtr replace_in_each(const Pattern& pattern, const std::string& content);
DecodeStepPtr strip_each(const StripRule& rule);
DecodeStepPtr strip_fused(const StripRule& rule, bool continues_text);

}  // namespace forerun::bpe
