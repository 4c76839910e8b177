#include "text/detokenizer.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <utility>

#include "text/bpe/pipeline.h"

namespace forerun {

Detokenizer::Detokenizer(const Tokenizer& tokenizer, bool continues_text)
    : tokenizer_(tokenizer), steps_(tokenizer.pipeline_->decoder.start(continues_text)) {}

std::string Detokenizer::push(Token token, bool keep_special) {
  const std::optional<std::string_view> spelling = tokenizer_.spelling(token);
  if (!spelling || (!keep_special && tokenizer_.is_special(token))) return "";
  return bpe::Decoder::run(steps_, {std::string(*spelling)}, false);
}

std::string Detokenizer::peek(std::size_t bytes) const {
  std::vector<std::string> strings;
  for (const bpe::DecodeStepPtr& step : steps_) step->peek(std::exchange(strings, {}), bytes, strings);
  return fmt::to_string(fmt::join(strings, ""));
}

std::string Detokenizer::flush() { return bpe::Decoder::run(steps_, {}, true); }

}  // namespace forerun
