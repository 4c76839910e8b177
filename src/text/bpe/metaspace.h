#pragma once

#include <string>

#include "text/bpe/spec.h"

namespace forerun::bpe {

// The settings that the Metaspace pre-tokenizer and decoder share.
struct Metaspace {
  enum class Prepend { kAlways, kFirst, kNever };

  explicit Metaspace(const Spec& spec);

  std::string marker;  // stands for a space, usually "▁"
  Prepend prepend = Prepend::kAlways;
};

}  // namespace forerun::bpe
