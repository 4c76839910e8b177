#include "text/detokenizer.h"

#include <utility>

#include "text/bpe/pipeline.h"

namespace forerun {
namespace {

std::string join(const std::vector<std::string>& strings) {
  std::string text;
  for (const std::string& string : strings) text += string;
  return text;
}

}  // namespace

Detokenizer::Detokenizer(const Tokenizer& tokenizer, bool continues_text)
    : pipeline_(tokenizer.pipeline_), steps_(pipeline_->decoder.start(continues_text)) {}

Detokenizer::Detokenizer(Detokenizer&&) noexcept = default;
Detokenizer& Detokenizer::operator=(Detokenizer&&) noexcept = default;
Detokenizer::~Detokenizer() = default;

std::string Detokenizer::push(Token token) {
  std::optional<std::string_view> spelling = pipeline_->added.spelling(token);
  if (!spelling) spelling = pipeline_->words.vocabulary().spelling(token);
  if (!spelling || pipeline_->added.is_special(*spelling)) return "";
  return run({std::string(*spelling)}, false);
}

std::string Detokenizer::peek(std::size_t bytes) const {
  std::vector<std::string> strings;
  for (const bpe::DecodeStepPtr& step : steps_) step->peek(std::exchange(strings, {}), bytes, strings);
  return join(strings);
}

std::string Detokenizer::flush() { return run({}, true); }

std::string Detokenizer::run(std::vector<std::string> strings, bool is_end) {
  for (const bpe::DecodeStepPtr& step : steps_) {
    std::vector<std::string> out;
    for (std::string& string : strings) step->push(std::move(string), out);
    if (is_end) step->flush(out);
    strings = std::move(out);
  }
  return join(strings);
}

}  // namespace forerun
