#include "text/jinja/strings.h"

#include <utf8proc.h>

#include <algorithm>

#include "base/fail.h"
#include "text/jinja/budget.h"
#include "text/jinja/value.h"
#include "text/utf8.h"

namespace forerun::jinja {
namespace {

bool within(char32_t point, utf8proc_category_t first, utf8proc_category_t last) {
  const utf8proc_category_t category = utf8proc_category(point);
  return first <= category && category <= last;
}

bool is_cased(char32_t point) { return within(point, UTF8PROC_CATEGORY_LU, UTF8PROC_CATEGORY_LT); }

// Whether a sigma at `at` takes the word-final lower case. Combining marks and apostrophes are skipped.
bool ends_word(std::u32string_view points, size_t at) {
  const auto counts = [](char32_t point) {
    return !within(point, UTF8PROC_CATEGORY_MN, UTF8PROC_CATEGORY_MN) &&
           std::u32string_view(U"'.:^`\u00B7\u2019\u00AD\u200D").find(point) == std::u32string_view::npos;
  };
  const auto before = std::find_if(points.rend() - at, points.rend(), counts);
  const auto after = std::find_if(points.begin() + at + 1, points.end(), counts);
  return before != points.rend() && is_cased(*before) && (after == points.end() || !is_cased(*after));
}

std::u32string lower_case(std::u32string_view points, size_t at) {
  if (points[at] == U'İ') return U"i\u0307";
  if (points[at] == U'Σ' && ends_word(points, at)) return U"ς";
  return {static_cast<char32_t>(utf8proc_tolower(points[at]))};
}

// Upper or title case. utf8proc maps only one to one, so ß, ﬁ and the like are expanded by case folding.
std::u32string upper_case(char32_t point, bool title) {
  utf8proc_int32_t folded[4];
  const auto count = utf8proc_decompose_char(point, folded, 4, UTF8PROC_CASEFOLD, nullptr);
  const utf8proc_int32_t single = title ? utf8proc_totitle(point) : utf8proc_toupper(point);
  if (count < 2 || utf8proc_category(point) == UTF8PROC_CATEGORY_LU ||
      (title && utf8proc_category(single) == UTF8PROC_CATEGORY_LT)) {
    return {static_cast<char32_t>(single)};
  }
  std::u32string out;
  for (int i = 0; i < count; ++i) {
    out += static_cast<char32_t>(title && i > 0 ? folded[i] : utf8proc_toupper(folded[i]));
  }
  return out;
}

template <class View>
bool starts_with(View text, View part) {
  const auto end = std::ranges::mismatch(text, part).in2;
  spend(kItemWork + 2 * (end - part.begin()));
  return end == part.end();
}

template <class View>
size_t find_first(View text, View part, size_t from) {
  const View head = part.substr(0, 1);
  size_t at = text.find(head, from);
  while (at != View::npos && !starts_with(text.substr(at), part)) at = text.find(head, at + 1);
  return at;
}

}  // namespace

std::u32string decode(std::string_view text) {
  spend(text.size() * kItemWork);
  return decode_utf8(text);
}

std::string encode(std::u32string_view points) {
  std::string text;
  for (const char32_t point : points) append_utf8(text, point);
  return text;
}

int64_t count_code_points(std::string_view text) {
  spend(text.size());
  return count_characters(text);
}

size_t find_text(std::string_view text, std::string_view part, size_t from) {
  return find_first(text, part, from);
}

size_t find_last_text(std::string_view text, std::string_view part) {
  const std::string_view head = part.substr(0, 1);
  size_t at = text.rfind(head);
  while (at != std::string_view::npos && !starts_with(text.substr(at), part))
    at = at == 0 ? std::string_view::npos : text.rfind(head, at - 1);
  return at;
}

bool is_space(char32_t point) {
  return (point >= '\t' && point <= '\r') || (point >= 0x1C && point <= 0x1F) || point == 0x85 ||
         within(point, UTF8PROC_CATEGORY_ZS, UTF8PROC_CATEGORY_ZP);
}

bool is_printable(char32_t point) {
  return point == ' ' || within(point, UTF8PROC_CATEGORY_LU, UTF8PROC_CATEGORY_SO);
}

bool is_letter(char32_t point) { return within(point, UTF8PROC_CATEGORY_LU, UTF8PROC_CATEGORY_LO); }

bool is_digit(char32_t point) { return utf8proc_category(point) == UTF8PROC_CATEGORY_ND; }

std::string_view strip(std::string_view text, Side side, const std::string* points) {
  const auto unwanted = [&](std::string_view point) {
    if (points) spend(points->size());
    return points ? find_text(*points, point) != std::string::npos : is_space(decode(point)[0]);
  };
  while (side != Side::kRight && !text.empty()) {
    size_t end = 1;
    while (end < text.size() && is_continuation_byte(text[end])) ++end;
    if (!unwanted(text.substr(0, end))) break;
    text.remove_prefix(end);
  }
  while (side != Side::kLeft && !text.empty()) {
    size_t start = text.size() - 1;
    while (start > 0 && is_continuation_byte(text[start])) --start;
    if (!unwanted(text.substr(start))) break;
    text = text.substr(0, start);
  }
  return text;
}

std::vector<std::string> split(std::string_view text, const std::string* separator, int64_t limit,
                               Side from) {
  if (separator && separator->empty()) fail("cannot split at an empty separator");
  const auto orient = [&](std::u32string points) {
    if (from == Side::kRight) std::reverse(points.begin(), points.end());
    return points;
  };
  const std::u32string points = orient(decode(text));
  const std::u32string gap = separator ? orient(decode(*separator)) : U"";
  std::vector<std::string> parts;
  for (size_t start = 0; start <= points.size();) {
    size_t end = points.size();
    const bool may_cut = limit < 0 || std::ssize(parts) < limit;
    if (separator) {
      if (may_cut) end = std::min(end, find_first<std::u32string_view>(points, gap, start));
    } else {
      start = std::find_if_not(points.begin() + start, points.end(), is_space) - points.begin();
      if (start == end) break;
      if (may_cut) end = std::find_if(points.begin() + start, points.end(), is_space) - points.begin();
    }
    parts.push_back(encode(orient(points.substr(start, end - start))));
    check_size(sizeof(Value), parts.size());
    start = end + gap.size();
  }
  if (from == Side::kRight) std::reverse(parts.begin(), parts.end());
  return parts;
}

std::vector<std::string> split_lines(std::string_view text, bool keep_ends) {
  const std::u32string points = decode(text);
  std::vector<std::string> lines;
  for (std::u32string_view rest = points; !rest.empty();) {
    const size_t end = std::min(rest.size(), rest.find_first_of(U"\n\r\v\f\x1C\x1D\x1E\x85\u2028\u2029"));
    const size_t next = std::min(rest.size(), end + (rest.substr(end, 2) == U"\r\n" ? 2 : 1));
    lines.push_back(encode(rest.substr(0, keep_ends ? next : end)));
    check_size(sizeof(Value), lines.size());
    rest.remove_prefix(next);
  }
  return lines;
}

std::string change_case(std::string_view text, Case to) {
  const std::u32string points = decode(text);
  std::u32string out;
  for (size_t i = 0; i < points.size(); ++i) {
    const bool initial = to != Case::kLower && (i == 0 || (to == Case::kTitle && !is_cased(points[i - 1])));
    out += to == Case::kUpper || initial ? upper_case(points[i], to != Case::kUpper) : lower_case(points, i);
  }
  return encode(out);
}

bool has_case(std::string_view text, Case wanted) {
  const auto category = wanted == Case::kLower ? UTF8PROC_CATEGORY_LL : UTF8PROC_CATEGORY_LU;
  bool found = false;
  for (const char32_t point : decode(text)) {
    if (!is_cased(point)) continue;
    if (utf8proc_category(point) != category) return false;
    found = true;
  }
  return found;
}

}  // namespace forerun::jinja
