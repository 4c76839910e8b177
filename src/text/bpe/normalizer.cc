#include "text/bpe/normalizer.h"

#include <utf8proc.h>

#include <algorithm>
#include <list>
#include <utility>

#include "base/check.h"
#include "base/fail.h"
#include "text/bpe/characters.h"
#include "text/bpe/pattern.h"
#include "text/utf8.h"

namespace forerun::bpe {
namespace {

using Codes = std::vector<utf8proc_int32_t>;

void check_growth(size_t before, size_t after) {
  if (after > max_grown_size(before))
    fail("the tokenizer's normalizer grows a text of {} bytes beyond {}", before, max_grown_size(before));
}

// Decomposes to NFD or NFKD. utf8proc_decompose() is avoided: it sorts combining marks in quadratic time.
Codes decompose(std::string_view text, bool compatibility) {
  const auto options =
      static_cast<utf8proc_option_t>(UTF8PROC_DECOMPOSE | (compatibility ? UTF8PROC_COMPAT : 0));
  constexpr int kMaxParts = 18;  // U+FDFA has the longest decomposition
  Codes codes;
  for (size_t offset = 0; offset < text.size();) {
    const auto [code, size] = character_at(text, offset);
    utf8proc_int32_t parts[kMaxParts];
    const auto count =
        utf8proc_decompose_char(static_cast<utf8proc_int32_t>(code), parts, kMaxParts, options, nullptr);
    FORERUN_CHECK(count >= 0 && count <= kMaxParts);
    codes.insert(codes.end(), parts, parts + count);
    offset += size;
  }
  const auto order = [](utf8proc_int32_t code) { return utf8proc_get_property(code)->combining_class; };
  for (auto run = codes.begin(); run != codes.end();) {
    const auto end = std::find_if(run, codes.end(), [&](auto code) { return order(code) == 0; });
    if (!std::ranges::is_sorted(run, end, {}, order)) {
      std::list marks(run, end);  // list::sort is stable
      marks.sort([&](auto a, auto b) { return order(a) < order(b); });
      std::ranges::copy(marks, run);
    }
    run = end == run ? end + 1 : end;
  }
  return codes;
}

void append_composed(std::string& text, Codes codes) {
  // U+11A7 composes with nothing, but utf8proc 2.8 drops it after a Hangul syllable, so it starts a new run.
  constexpr utf8proc_int32_t kHangulOYae = 0x11A7;
  constexpr auto kOptions = static_cast<utf8proc_option_t>(UTF8PROC_COMPOSE | UTF8PROC_STABLE);
  for (auto run = codes.begin(); run != codes.end();) {
    const auto end = std::find(run + 1, codes.end(), kHangulOYae);
    const auto count = utf8proc_normalize_utf32(&*run, end - run, kOptions);
    std::for_each(run, run + count, [&](auto code) { append_utf8(text, code); });
    run = end;
  }
}

Normalizer::Step unicode_form(bool compatibility, bool compose) {
  return [=](Piece piece, std::string& out) -> Piece {
    if (std::ranges::none_of(piece.text, [](char byte) { return (byte & 0x80) != 0; })) return piece;
    if (compose) {
      append_composed(out, decompose(piece.text, compatibility));
    } else {
      for (const auto code : decompose(piece.text, compatibility)) append_utf8(out, code);
    }
    return {out, piece.starts_input};
  };
}

Piece lowercase(Piece piece, std::string& out) {
  for (const char32_t code : decode_utf8(piece.text)) {
    append_utf8(out, utf8proc_tolower(static_cast<utf8proc_int32_t>(code)));
    if (code == U'İ') append_utf8(out, 0x307);  // the one letter whose lower case is two characters
  }
  return {out, piece.starts_input};
}

// BERT treats each of these ideographs as a word. The ranges are those of `tokenizers`.
bool is_cjk_ideograph(char32_t code) {
  constexpr std::pair<char32_t, char32_t> kRanges[] = {
      {0x3400, 0x4DBF},   {0x4E00, 0x9FFF},   {0xF900, 0xFAFF},  {0x20000, 0x2A6DF},
      {0x2A700, 0x2B81F}, {0x2B920, 0x2CEAF}, {0x2F800, 0x2FA1F}};
  return std::ranges::any_of(kRanges,
                             [&](auto range) { return code >= range.first && code <= range.second; });
}

bool is_dropped_by_bert(char32_t code) {
  if (code == '\t' || code == '\n' || code == '\r') return false;
  const utf8proc_category_t kind = utf8proc_category(static_cast<utf8proc_int32_t>(code));
  return code == 0xFFFD || kind == UTF8PROC_CATEGORY_CC || kind == UTF8PROC_CATEGORY_CF ||
         kind == UTF8PROC_CATEGORY_CO;
}

Normalizer::Step bert(const Spec& spec) {
  const bool lowers = spec["lowercase"].flag(true);
  return
      [lowers, cleans = spec["clean_text"].flag(true), splits_cjk = spec["handle_chinese_chars"].flag(true),
       strips_accents = spec["strip_accents"].flag(lowers)](Piece piece, std::string& out) -> Piece {
        std::string text;
        for (const char32_t code : decode_utf8(piece.text)) {
          if (cleans && is_dropped_by_bert(code)) {
            piece.starts_input &= !text.empty();
            continue;
          }
          const bool stands_alone = splits_cjk && is_cjk_ideograph(code);
          if (stands_alone) text += ' ';
          append_utf8(text, cleans && is_space(code) ? U' ' : code);
          if (stands_alone) text += ' ';
        }
        for (const auto code : strips_accents ? decompose(std::exchange(text, {}), false) : Codes()) {
          if (utf8proc_category(code) != UTF8PROC_CATEGORY_MN) append_utf8(text, code);
          piece.starts_input &= !text.empty();
        }
        if (lowers) return lowercase({text, piece.starts_input}, out);
        return {out = std::move(text), piece.starts_input};
      };
}

Normalizer::Step prepend(const Spec& spec) {
  return [prefix = spec["prepend"].text()](Piece piece, std::string& out) -> Piece {
    return {out.append(prefix).append(piece.text), piece.starts_input};
  };
}

Normalizer::Step replace(const Spec& spec) {
  return [pattern = Pattern::from(spec["pattern"]), content = spec["content"].text()](
             Piece piece, std::string& out) -> Piece {
    bool starts_input = piece.starts_input;
    pattern.partition(piece.text, [&](std::string_view part, bool is_match) {
      // `tokenizers` aligns a replacement with the last character it replaces, which affects starts_input.
      const bool at_start = is_match && !part.empty() && part.data() == piece.text.data();
      if (at_start && (content.empty() || !is_one_character(part))) starts_input = false;
      out += is_match ? std::string_view(content) : part;
      check_growth(piece.text.size(), out.size());
    });
    return {out, starts_input};
  };
}

Normalizer::Step strip(const Spec& spec) {
  return [left = spec["strip_left"].flag(true), right = spec["strip_right"].flag(true)](Piece piece,
                                                                                        std::string&) {
    std::string_view kept = piece.text;
    if (left) kept.remove_prefix(leading_space(kept));
    if (right) kept.remove_suffix(trailing_space(kept));
    return piece.narrowed_to(kept);
  };
}

Normalizer::Step make_step(const Spec& spec) {
  const std::string& type = spec["type"].text();
  if (type == "NFC" || type == "NFD" || type == "NFKC" || type == "NFKD") {
    return unicode_form(type.starts_with("NFK"), type.ends_with("C"));
  }
  if (type == "Lowercase") return lowercase;
  if (type == "BertNormalizer") return bert(spec);
  if (type == "Prepend") return prepend(spec);
  if (type == "Replace") return replace(spec);
  if (type == "Strip") return strip(spec);
  spec["type"].refuse(
      "supported are NFC, NFD, NFKC, NFKD, Lowercase, BertNormalizer, Prepend, Replace, Strip and Sequence");
}

}  // namespace

Normalizer::Normalizer(const Spec& spec, bool lowers_case) {
  if (lowers_case) steps_.emplace_back(lowercase);
  for (const Spec& step : spec.steps("normalizers")) steps_.push_back(make_step(step));
}

Piece Normalizer::apply(Piece piece, std::string& storage) const {
  const size_t size = piece.text.size();
  for (const Step& step : steps_) {
    if (piece.text.empty()) break;
    std::string written;
    piece = step(piece, written);
    check_growth(size, piece.text.size());
    if (piece.text.data() == written.data()) piece.text = storage = std::move(written);
  }
  return piece;
}

}  // namespace forerun::bpe
