#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "text/bpe/metaspace.h"
#include "text/bpe/pattern.h"

namespace forerun::bpe {

// One step of decoding one text. It maps strings to strings, all valid UTF-8: whole tokens at first, and
// fragments of one text once a step has fused them.
class DecodeStep {
 public:
  using Strings = std::vector<std::string>;

  virtual ~DecodeStep() = default;

  virtual void push(std::string text, Strings& out) = 0;
  virtual void flush(Strings& /*out*/) {}
  // Maps what earlier steps hold back, without a change of state. A step that holds back valid text adds its
  // last `bytes` bytes, in whole characters.
  virtual void peek(const Strings& in, std::size_t bytes, Strings& out) const = 0;
};

using DecodeStepPtr = std::unique_ptr<DecodeStep>;

// Up to `start` copies of `character` go from the front, and up to `stop` from the back.
struct StripRule {
  std::string character;
  int start, stop;
};

// Of a token such as <0x0A>.
std::optional<char> byte_of(std::string_view token);

DecodeStepPtr join_with_spaces(bool continues_text);
DecodeStepPtr decode_byte_level();
DecodeStepPtr decode_byte_fallback();
DecodeStepPtr decode_metaspace(const Metaspace& metaspace, bool continues_text);
DecodeStepPtr replace_in_each(const Pattern& pattern, const std::string& content);
DecodeStepPtr strip_each(const StripRule& rule);
DecodeStepPtr strip_fused(const StripRule& rule, bool continues_text);

}  // namespace forerun::bpe
