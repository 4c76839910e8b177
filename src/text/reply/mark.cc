#include "text/reply/mark.h"

#include <fmt/core.h>

#include <cctype>

#include "io/blanks.h"

namespace forerun {
namespace {

// These bound the text that a parser holds back for one mark.
constexpr std::size_t kLongestField = 256;
constexpr std::size_t kLongestGap = 64;

using State = MarkMatch::State;

std::size_t blanks_at(std::string_view text, std::size_t at) {
  return std::min(text.find_first_not_of(kBlanks, at), text.size()) - at;
}

bool is_gap_between_tags(std::string_view mark, std::size_t at) {
  return at > 0 && mark[at - 1] == '>' && mark[at] == '<';
}

// Whether `byte` may be part of a field, which `rest` follows in its mark. If no fixed text follows a name, a
// blank or a bracket ends it.
bool fits_field(char byte, char field, std::string_view rest) {
  if (field == kWordField) return is_word_byte(byte);
  if (is_among(byte, "<>\n")) return false;
  return (!rest.empty() && !is_blank(rest[0])) || !(is_blank(byte) || is_among(byte, "{[]("));
}

MarkMatch match_from(std::string_view mark, std::string_view text, MarkMatch match);

// Takes the shortest field after which the rest of the mark matches.
MarkMatch match_field(char field, std::string_view rest, std::string_view text, MarkMatch match) {
  const std::size_t start = match.size;
  if (start > 0 && text.substr(start - 1).starts_with("</")) return {};  // an end tag names no key
  const bool is_first_name = field != kWordField && match.name.empty();
  for (; match.size - start <= kLongestField; ++match.size) {
    if (match.size == text.size()) return {State::kPartial};
    const bool goes_on = fits_field(text[match.size], field, rest);
    if (match.size > start && (!rest.empty() || !goes_on)) {
      if (field == kWordField) match.word = text.substr(start, match.size - start);
      if (is_first_name) match.name = text.substr(start, match.size - start);
      if (const MarkMatch whole = match_from(rest, text, match); !whole.is_none()) return whole;
    }
    if (!goes_on) break;
  }
  return {};
}

// Matches `mark` against `text` from `match.size` on.
MarkMatch match_from(std::string_view mark, std::string_view text, MarkMatch match) {
  for (std::size_t i = 0; i < mark.size(); ++i) {
    if (is_among(mark[i], kFields)) return match_field(mark[i], mark.substr(i + 1), text, match);
    if (is_blank(mark[i]) || is_gap_between_tags(mark, i)) {
      const std::size_t blanks = blanks_at(text, match.size);
      i += blanks_at(mark, i);
      if (i == mark.size() && blanks > 0) break;
      if (blanks > kLongestGap) return {};
      match.size += blanks;
      if (i < mark.size() && is_among(mark[i], kFields)) return match_from(mark.substr(i), text, match);
    }
    if (match.size == text.size()) return {State::kPartial};
    if (i == mark.size() || text[match.size++] != mark[i]) return {};
  }
  match.state = State::kWhole;
  return match;
}

// `gap(size, is_needed)` is the regex for a run of `size` blanks in the mark.
std::string regex_of(std::string_view mark, std::string_view word, std::string_view name, auto gap) {
  std::string regex;
  for (std::size_t i = 0; i < mark.size(); ++i) {
    if (is_blank(mark[i])) {
      const std::size_t size = blanks_at(mark, i);
      const bool parts_words = i > 0 && i + size < mark.size() && is_word_byte(mark[i + size]) &&
                               (is_word_byte(mark[i - 1]) || mark[i - 1] == '"');
      regex += gap(size, parts_words);
      i += size - 1;
    } else if (is_among(mark[i], kFields)) {
      regex += mark[i] == kWordField ? word : name;
    } else {
      if (is_gap_between_tags(mark, i)) regex += gap(0, false);
      if (std::ispunct(static_cast<unsigned char>(mark[i])) != 0) regex += '\\';
      regex += mark[i];
    }
  }
  return regex;
}

}  // namespace

MarkMatch match_mark(std::string_view mark, std::string_view text) {
  return mark.empty() ? MarkMatch{} : match_from(mark, text, {});
}

// White space is bounded, or a model could write it forever.
std::string written_regex(std::string_view mark) {
  return regex_of(mark, "[A-Za-z0-9_-]{1,40}", R"([^<>\n]{1,60})", [](std::size_t size, bool is_needed) {
    return fmt::format(R"([ \n\t\r]{{{},{}}})", is_needed ? 1 : 0, std::min(size + 3, kLongestGap / 4));
  });
}

std::string accepted_regex(std::string_view mark) {
  return regex_of(mark, "[A-Za-z0-9_-]+", R"([^<>\n]+)",
                  [](std::size_t /*size*/, bool /*is_needed*/) { return R"(\s*)"; });
}

std::string replaced(std::string_view text, std::string_view from, std::string_view to) {
  std::string result;
  for (std::size_t at = 0; (at = text.find(from)) != std::string_view::npos;
       text.remove_prefix(at + from.size()))
    result.append(text.substr(0, at)).append(to);
  return result.append(text);
}

bool is_word_byte(char byte) {
  return std::isalnum(static_cast<unsigned char>(byte)) != 0 || byte == '_' || byte == '-';
}

}  // namespace forerun
