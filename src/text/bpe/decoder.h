#pragma once

#include <functional>
#include <vector>

#include "text/bpe/decode_steps.h"
#include "text/bpe/spec.h"

namespace forerun::bpe {

// The "decoder" of tokenizer.json. Steps have state, so each text gets its own.
class Decoder {
 public:
  explicit Decoder(const Spec& spec);

  std::vector<DecodeStepPtr> start(bool continues_text) const;
  // Passes tokens through the steps. With `is_end`, they hold nothing back.
  static std::string run(const std::vector<DecodeStepPtr>& steps, DecodeStep::Strings tokens, bool is_end);

  // What a token adds in the middle of a text.
  std::string bytes_of(std::string_view token) const;

 private:
  void add(const Spec& spec);

  std::vector<std::function<DecodeStepPtr(bool continues_text)>> makers_;
  bool fused_ = false;      // by the steps added so far
  std::size_t growth_ = 1;  // the most bytes that they make of one
  bool spells_bytes_ = false;
  bool has_byte_tokens_ = false;
};

}  // namespace forerun::bpe
