#include "text/bpe/decode_steps.h"

#include <algorithm>
#include <charconv>
#include <utility>

#include "text/bpe/byte_alphabet.h"
#include "text/utf8.h"

namespace forerun::bpe {
namespace {

constexpr std::string_view kReplacement = "\uFFFD";

template <class Step>
void push_to_copy(const Step& step, const DecodeStep::Strings& in, DecodeStep::Strings& out) {
  if (in.empty()) return;
  Step copy = step;
  for (const std::string& text : in) copy.push(text, out);
}

// A step that holds nothing back.
template <class Function>
DecodeStepPtr map_each(Function function) {
  struct Step : DecodeStep {
    explicit Step(Function function) : function(std::move(function)) {}
    void push(std::string text, Strings& out) override { out.push_back(function(std::move(text))); }
    void peek(const Strings& in, size_t /*bytes*/, Strings& out) const override {
      push_to_copy(*this, in, out);
    }
    Function function;
  };
  return std::make_unique<Step>(std::move(function));
}

// Each maximal invalid UTF-8 subsequence becomes one U+FFFD.
class ByteLevel : public DecodeStep {
 public:
  void push(std::string token, Strings& out) override {
    std::string text;
    for (const char byte : read_spelled_bytes(token).value_or(token)) {
      if (!held_.empty() && !continues(byte)) {
        text += kReplacement;
        held_.clear();
      }
      held_ += byte;
      const size_t size = character_size(held_[0]);
      if (held_.size() < size) continue;
      text += size == 0 ? kReplacement : std::string_view(held_);
      held_.clear();
    }
    out.push_back(std::move(text));
  }

  void flush(Strings& out) override {
    if (!held_.empty()) out.emplace_back(kReplacement);
    held_.clear();
  }

  void peek(const Strings& in, size_t /*bytes*/, Strings& out) const override {
    push_to_copy(*this, in, out);
  }

 private:
  // 0 if no character begins with this byte.
  static size_t character_size(unsigned char lead) {
    return lead < 0x80 ? 1 : lead < 0xC2 ? 0 : lead < 0xE0 ? 2 : lead < 0xF0 ? 3 : lead < 0xF5 ? 4 : 0;
  }

  // Whether `byte` validly continues held_. Any padding will do: only a second byte has a narrower range.
  bool continues(char byte) const {
    std::string completed = held_ + byte;
    completed.resize(character_size(held_[0]), '\x80');
    return is_valid_utf8(completed);
  }

  std::string held_;  // an incomplete character
};

// One bad byte turns its whole run of byte tokens into U+FFFD, one each, so a run is held until it ends.
class ByteFallback : public DecodeStep {
 public:
  void push(std::string token, Strings& out) override {
    if (const std::optional<char> byte = byte_of(token)) {
      run_.push_back(*byte);
      const std::string_view open = std::string_view(run_).substr(valid_);
      if (open.size() <= kMaxCharacterBytes && is_valid_utf8(open)) valid_ = run_.size();
      return;
    }
    flush(out);
    out.push_back(std::move(token));
  }

  void flush(Strings& out) override {
    if (run_.empty()) return;
    if (valid_ == run_.size()) {
      out.push_back(run_);
    } else {
      out.insert(out.end(), run_.size(), std::string(kReplacement));
    }
    run_.clear();
    valid_ = 0;
  }

  void peek(const Strings& in, size_t bytes, Strings& out) const override {
    if (!run_.empty() && valid_ == run_.size()) {
      size_t start = run_.size() - std::min(run_.size(), bytes);
      while (is_continuation_byte(run_[start])) --start;
      out.push_back(run_.substr(start));
    }
    out.insert(out.end(), in.begin(), in.end());
  }

 private:
  std::string run_;
  size_t valid_ = 0;  // the length of run_'s longest valid UTF-8 prefix
};

// Returns how many of the `count` copies are left to remove.
int strip_front(std::string& text, const std::string& character, int count) {
  for (; count > 0 && text.starts_with(character); --count) text.erase(0, character.size());
  return count;
}

// Returns what it removed.
std::string strip_back(std::string& text, const std::string& character, int count) {
  std::string removed;
  for (; count > 0 && text.ends_with(character); --count) {
    text.resize(text.size() - character.size());
    removed += character;
  }
  return removed;
}

}  // namespace

DecodeStepPtr join_with_spaces(bool continues_text) {
  return map_each([started = continues_text](const std::string& token) mutable {
    return std::exchange(started, true) ? " " + token : token;
  });
}

std::optional<char> byte_of(std::string_view token) {
  if (token.size() != 6 || !token.starts_with("<0x") || !token.ends_with('>')) return std::nullopt;
  unsigned char byte = 0;
  if (std::from_chars(&token[3], &token[5], byte, 16).ptr != &token[5]) return std::nullopt;
  return static_cast<char>(byte);
}

DecodeStepPtr decode_byte_level() { return std::make_unique<ByteLevel>(); }

DecodeStepPtr decode_byte_fallback() { return std::make_unique<ByteFallback>(); }

// The first token loses all its "▁" markers, not only a leading one, as in `tokenizers`.
DecodeStepPtr decode_metaspace(const Metaspace& metaspace, bool continues_text) {
  const bool strips = !continues_text && metaspace.prepend != Metaspace::Prepend::kNever;
  return map_each(
      [marker = Pattern::literal(metaspace.marker), first = strips](const std::string& token) mutable {
        return marker.replace(token, std::exchange(first, false) ? "" : " ");
      });
}

// The clean-up drops the space before some punctuation and contractions. It sees one token at a time.
DecodeStepPtr decode_word_piece(const std::string& prefix, bool cleans_up, bool continues_text) {
  return map_each([prefix, cleans_up, started = continues_text](const std::string& token) mutable {
    if (!std::exchange(started, true)) return token;
    if (token.starts_with(prefix)) return token.substr(prefix.size());
    const auto starts = [&](std::string_view tight) { return token.starts_with(tight); };
    constexpr std::string_view kTight[] = {".", "?", "!", ",", "n't", "'m", "'s", "'ve", "'re"};
    return cleans_up && std::ranges::any_of(kTight, starts) ? token : " " + token;
  });
}

DecodeStepPtr replace_in_each(const Pattern& pattern, const std::string& content) {
  return map_each([pattern, content](const std::string& text) { return pattern.replace(text, content); });
}

DecodeStepPtr strip_each(const StripRule& rule) {
  return map_each([rule](std::string token) {
    strip_front(token, rule.character, rule.start);
    strip_back(token, rule.character, rule.stop);
    return token;
  });
}

// Trailing copies of the character wait in `tail` until more text follows, so at the end they are dropped.
DecodeStepPtr strip_fused(const StripRule& rule, bool continues_text) {
  return map_each(
      [rule, front = continues_text ? 0 : rule.start, tail = std::string()](std::string text) mutable {
        front = strip_front(text, rule.character, front);
        if (!text.empty()) front = 0;
        text.insert(0, tail);
        tail = strip_back(text, rule.character, rule.stop);
        return text;
      });
}

}  // namespace forerun::bpe
