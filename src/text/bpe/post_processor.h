#pragma once

#include "text/bpe/spec.h"
#include "text/template_tokens.h"

namespace forerun::bpe {

// Reads the "post_processor" of tokenizer.json.
TemplateTokens read_post_processor(const Spec& spec, int vocabulary_size);

}  // namespace forerun::bpe
