#pragma once

#include <string>
#include <string_view>

namespace forerun::bpe {

// Rewrites an expression of tokenizer.json, which is in Oniguruma's Ruby syntax, so that PCRE2 with UTF, UCP
// and MULTILINE matches the same. Refuses what the two read differently and this cannot rewrite.
std::string oniguruma_to_pcre2(std::string_view expression);

}  // namespace forerun::bpe
