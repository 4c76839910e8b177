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

 private:
  void add(const Spec& spec);

  std::vector<std::function<DecodeStepPtr(bool continues_text)>> makers_;
  bool fused_ = false;  // by the steps added so far
};

}  // namespace forerun::bpe
