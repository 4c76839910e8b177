#include "text/bpe/pre_tokenizer.h"

#include <string>

#include "base/fail.h"
#include "text/bpe/byte_alphabet.h"
#include "text/bpe/characters.h"
#include "text/bpe/metaspace.h"
#include "text/bpe/pattern.h"

namespace forerun::bpe {
namespace {

// What ByteLevel's use_regex means: the expression that GPT-2 was trained with.
constexpr std::string_view kGpt2Words =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";

// What becomes of the delimiters that a pattern finds.
enum class Behavior { kRemoved, kIsolated, kMergedWithPrevious, kMergedWithNext, kContiguous };

Behavior read_behavior(const Spec& spec) {
  const std::string& name = spec.text();
  if (name == "Removed") return Behavior::kRemoved;
  if (name == "Isolated") return Behavior::kIsolated;
  if (name == "MergedWithPrevious") return Behavior::kMergedWithPrevious;
  if (name == "MergedWithNext") return Behavior::kMergedWithNext;
  if (name == "Contiguous") return Behavior::kContiguous;
  spec.refuse("supported are Removed, Isolated, MergedWithPrevious, MergedWithNext and Contiguous");
}

// Whether two adjacent parts stay in one piece, given which of them are delimiters.
bool stay_together(Behavior behavior, bool left, bool right) {
  return (behavior == Behavior::kMergedWithPrevious && !left && right) ||
         (behavior == Behavior::kMergedWithNext && left && !right) ||
         (behavior == Behavior::kContiguous && left == right);
}

PreTokenizer::Step split_on(Pattern pattern, Behavior behavior, bool invert = false) {
  return [pattern = std::move(pattern), behavior, invert](Piece piece, const PieceSink& emit) {
    std::string_view open = piece.text.substr(0, 0);
    bool after_delimiter = false;
    pattern.partition(piece.text, [&](std::string_view part, bool is_match) {
      const bool is_delimiter = is_match != invert;
      if (stay_together(behavior, after_delimiter, is_delimiter)) {
        open = {open.data(), open.size() + part.size()};
      } else {
        emit(piece.narrowed_to(open));
        open = is_delimiter && behavior == Behavior::kRemoved ? part.substr(0, 0) : part;
      }
      after_delimiter = is_delimiter;
    });
    emit(piece.narrowed_to(open));
  };
}

}  // namespace

PreTokenizer::PreTokenizer(const Spec& spec) {
  for (const Spec& step : spec.steps("pretokenizers")) add(step);
}

void PreTokenizer::add(const Spec& spec) {
  const std::string& type = spec["type"].text();
  if (type == "ByteLevel") {
    add_byte_level(spec);
  } else if (type == "Metaspace") {
    add_metaspace(spec);
  } else if (type == "Split") {
    const Behavior behavior = read_behavior(spec["behavior"]);
    steps_.push_back(split_on(Pattern::from(spec["pattern"]), behavior, spec["invert"].flag(false)));
  } else if (type == "Digits") {
    const Behavior behavior =
        spec["individual_digits"].flag(false) ? Behavior::kIsolated : Behavior::kContiguous;
    steps_.push_back(split_on(Pattern::character_class(is_number), behavior));
  } else if (type == "Punctuation") {
    const Behavior behavior = spec["behavior"] ? read_behavior(spec["behavior"]) : Behavior::kIsolated;
    steps_.push_back(split_on(Pattern::character_class(is_punctuation), behavior));
  } else if (type == "BertPreTokenizer") {
    steps_.push_back(split_on(Pattern::character_class(is_space), Behavior::kRemoved));
    steps_.push_back(split_on(Pattern::character_class(is_punctuation), Behavior::kIsolated));
  } else {
    spec["type"].refuse(
        "supported are ByteLevel, Metaspace, Split, Digits, Punctuation, BertPreTokenizer and Sequence");
  }
}

void PreTokenizer::add_byte_level(const Spec& spec) {
  if (spec["add_prefix_space"].flag(true)) {
    steps_.emplace_back([](Piece piece, const PieceSink& emit) {
      if (piece.text.starts_with(' ')) return emit(piece);
      emit({std::string(" ").append(piece.text), piece.starts_input});
    });
  }
  if (spec["use_regex"].flag(true))
    steps_.push_back(split_on(Pattern::regex(kGpt2Words), Behavior::kIsolated));
  steps_.emplace_back(
      [](Piece piece, const PieceSink& emit) { emit({spell_bytes(piece.text), piece.starts_input}); });
}

void PreTokenizer::add_metaspace(const Spec& spec) {
  const Metaspace metaspace(spec);
  steps_.emplace_back([metaspace, space = Pattern::literal(" ")](Piece piece, const PieceSink& emit) {
    std::string text = space.replace(piece.text, metaspace.marker);
    const bool prepend = metaspace.prepend == Metaspace::Prepend::kAlways ||
                         (metaspace.prepend == Metaspace::Prepend::kFirst && piece.starts_input);
    if (prepend && !text.starts_with(metaspace.marker)) text.insert(0, metaspace.marker);
    emit({text, piece.starts_input});
  });
  if (spec["split"].flag(true)) {
    steps_.push_back(split_on(Pattern::literal(metaspace.marker), Behavior::kMergedWithNext));
  }
}

void PreTokenizer::split(Piece piece, const PieceSink& on_word) const {
  size_t room = (steps_.size() + 1) * max_grown_size(piece.text.size());
  run(0, piece, room, on_word);
}

void PreTokenizer::run(size_t step, Piece piece, size_t& room, const PieceSink& on_word) const {
  if (piece.text.empty()) return;
  if (piece.text.size() > room) fail("the tokenizer's pre_tokenizer grows the text too many times over");
  room -= piece.text.size();
  if (step == steps_.size()) return on_word(piece);
  const auto next = [&](Piece part) { run(step + 1, part, room, on_word); };
  steps_[step](piece, std::cref(next));  // with cref, std::function does not allocate for each word
}

}  // namespace forerun::bpe
