#pragma once

#include <functional>
#include <vector>

#include "text/bpe/decode_steps.h"
#include "text/bpe/spec.h"

namespace forerun::bpe {

// The "decoder" of tokenizer.json. Its steps are stateful, so start() makes new ones for each text.
class Decoder {
 public:
  explicit Decoder(const Spec& spec);

  std::vector<DecodeStepPtr> start(bool continues_text) const;
  // Passes tokens through the steps. With `is_end`, they hold nothing back.
  static std::string run(const std::vector<DecodeStepPtr>& steps, DecodeStep::Strings tokens, bool is_end);

  // The bytes that a token adds in the middle of a text.
  std::string bytes_of(std::string_view token) const;

 private:
  void add(const Spec& spec);

  std::vector<std::function<DecodeStepPtr(bool continues_text)>> factories_;
  bool fused_ = false;      // whether an earlier step has joined the tokens into one text
  std::size_t growth_ = 1;  // the most output bytes per input byte, over the steps so far
  bool is_byte_level_ = false;
  bool has_byte_fallback_ = false;
};

}  // namespace forerun::bpe
