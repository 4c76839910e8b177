#pragma once

#include "checkpoint/gguf_blocks.h"

namespace forerun {

// The decoders for GGUF's IQ1, IQ2 and IQ3 types. block_codings() includes them.
std::span<const BlockCoding> iq_codings();

}  // namespace forerun
