#include "text/derive/lexemes.h"

#include <algorithm>

#include "io/blanks.h"

namespace forerun {
namespace {

constexpr std::string_view kSingles =
    "[]{}(),;\1\2\3";  // the lexemes of one byte; the last three are kFields

// The size of the tag that `text` starts with, or 0. Tags are <any text>, [CAPITALS] and [|word|].
std::size_t tag_size(std::string_view text) {
  const bool is_angled = text.starts_with('<');
  if (!is_angled && !text.starts_with('[')) return 0;
  const std::size_t last = is_angled ? text.find_first_of("<>\n", 1)
                           : text.starts_with("[|")
                               ? text.find_first_of("[] \n", 1)
                               : text.find_first_not_of("ABCDEFGHIJKLMNOPQRSTUVWXYZ_/ ", 1);
  return last != std::string_view::npos && last > 1 && text[last] == (is_angled ? '>' : ']') ? last + 1 : 0;
}

}  // namespace

std::vector<std::string_view> lexemes_of(std::string_view text) {
  const auto ends_run = [](char byte) { return is_blank(byte) || byte == '<' || is_among(byte, kSingles); };
  std::vector<std::string_view> lexemes;
  for (text = trimmed(text); !text.empty(); text = trimmed(text.substr(lexemes.back().size()))) {
    std::size_t size =
        is_among(text[0], kSingles) ? std::max<std::size_t>(tag_size(text), 1) : tag_size(text);
    if (size == 0) size = std::find_if(text.begin() + 1, text.end(), ends_run) - text.begin();
    lexemes.push_back(text.substr(0, size));
  }
  return lexemes;
}

bool is_tag(std::string_view lexeme) { return tag_size(lexeme) > 0; }

std::string_view take_common_start(std::string_view& first, std::string_view& second) {
  const std::vector<std::string_view> own = lexemes_of(first);
  const std::vector<std::string_view> other = lexemes_of(second);
  const std::size_t count = std::ranges::mismatch(own, other).in1 - own.begin();
  if (count == 0) return {};
  const std::string_view common = first.substr(0, end_in(first, own[count - 1]));
  first.remove_prefix(common.size());
  second.remove_prefix(end_in(second, other[count - 1]));
  return common;
}

std::string_view take_common_end(std::string_view& first, std::string_view& second) {
  const std::vector<std::string_view> own = lexemes_of(first);
  const std::vector<std::string_view> other = lexemes_of(second);
  const std::size_t count =
      std::mismatch(own.rbegin(), own.rend(), other.rbegin(), other.rend()).first - own.rbegin();
  if (count == 0) return {};
  const std::string_view common = first.substr(start_in(first, own[own.size() - count]));
  first.remove_suffix(common.size());
  second = second.substr(0, start_in(second, other[other.size() - count]));
  return common;
}

std::string_view without_start(std::string_view text, std::string_view part) {
  std::string_view rest = text;
  take_common_start(rest, part);
  return trimmed(part).empty() ? rest : text;
}

std::string_view without_end(std::string_view text, std::string_view part) {
  std::string_view rest = text;
  take_common_end(rest, part);
  return trimmed(part).empty() ? rest : text;
}

}  // namespace forerun
