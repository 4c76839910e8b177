#pragma once

#include <string>
#include <string_view>

namespace forerun::bpe {

// Translates a regex of tokenizer.json from Oniguruma's Ruby syntax to PCRE2 with UTF, UCP and MULTILINE.
// Throws for a construct that the two engines read differently and that cannot be translated.
std::string oniguruma_to_pcre2(std::string_view expression);

}  // namespace forerun::bpe
