#include "text/bpe/decoder.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "text/bpe/byte_alphabet.h"
#include "text/bpe/characters.h"

namespace forerun::bpe {

Decoder::Decoder(const Spec& spec) {
  if (!spec) factories_.emplace_back(join_with_spaces);
  for (const Spec& step : spec.steps("decoders")) add(step);
}

void Decoder::add(const Spec& spec) {
  const std::string& type = spec["type"].text();
  // Some steps work on single tokens. After the tokens are fused, they would need the whole text at once.
  const auto require_tokens = [&] {
    if (fused_) spec["type"].refuse("it cannot be streamed after Fuse or ByteLevel");
  };
  if (type == "Fuse") {
    fused_ = true;
  } else if (type == "ByteLevel") {
    require_tokens();
    factories_.emplace_back([](bool) { return decode_byte_level(); });
    fused_ = is_byte_level_ = true;
  } else if (type == "ByteFallback") {
    require_tokens();
    factories_.emplace_back([](bool) { return decode_byte_fallback(); });
    has_byte_fallback_ = true;
  } else if (type == "Metaspace") {
    require_tokens();
    factories_.emplace_back(std::bind_front(decode_metaspace, Metaspace(spec)));
  } else if (type == "WordPiece") {
    require_tokens();
    factories_.emplace_back(
        std::bind_front(decode_word_piece, spec["prefix"].text(), spec["cleanup"].flag(true)));
  } else if (type == "Replace") {
    const Spec literal = spec["pattern"]["String"];
    if (!literal || !is_one_character(literal.text())) require_tokens();
    growth_ *= spec["content"].text().size() + 1;
    if (growth_ > max_grown_size(1))
      spec["content"].refuse("with the steps before, it could make a text a thousand times as long");
    factories_.emplace_back([pattern = Pattern::from(spec["pattern"]), content = spec["content"].text()](
                                bool) { return replace_in_each(pattern, content); });
  } else if (type == "Strip") {
    const StripRule rule{spec["content"].character(), spec["start"].integer(), spec["stop"].integer()};
    factories_.emplace_back([rule, fused = fused_](bool continues_text) {
      return fused ? strip_fused(rule, continues_text) : strip_each(rule);
    });
  } else {
    spec["type"].refuse(
        "supported are ByteLevel, ByteFallback, Metaspace, WordPiece, Replace, Fuse, Strip and Sequence");
  }
}

std::vector<DecodeStepPtr> Decoder::start(bool continues_text) const {
  std::vector<DecodeStepPtr> steps;
  steps.reserve(factories_.size());
  for (const auto& make : factories_) steps.push_back(make(continues_text));
  return steps;
}

std::string Decoder::run(const std::vector<DecodeStepPtr>& steps, DecodeStep::Strings tokens, bool is_end) {
  for (const DecodeStepPtr& step : steps) {
    DecodeStep::Strings out;
    for (std::string& token : tokens) step->push(std::move(token), out);
    if (is_end) step->flush(out);
    tokens = std::move(out);
  }
  return fmt::to_string(fmt::join(tokens, ""));
}

std::string Decoder::bytes_of(std::string_view token) const {
  if (is_byte_level_) return read_spelled_bytes(token).value_or(std::string(token));
  if (const std::optional<char> byte = byte_of(token); byte && has_byte_fallback_) return {*byte};
  return run(start(true), {std::string(token)}, true);
}

}  // namespace forerun::bpe
