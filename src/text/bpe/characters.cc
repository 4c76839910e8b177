#include "text/bpe/characters.h"

#include <utf8proc.h>

#include "base/check.h"
#include "text/utf8.h"

namespace forerun::bpe {
namespace {

bool within(char32_t code, char32_t first, char32_t last) { return first <= code && code <= last; }

bool has_category(char32_t code, utf8proc_category_t first, utf8proc_category_t last) {
  const utf8proc_category_t category = utf8proc_category(static_cast<utf8proc_int32_t>(code));
  return first <= category && category <= last;
}

}  // namespace

Character character_at(std::string_view text, size_t offset) {
  utf8proc_int32_t code = 0;
  const auto size = utf8proc_iterate(reinterpret_cast<const utf8proc_uint8_t*>(text.data() + offset),
                                     static_cast<utf8proc_ssize_t>(text.size() - offset), &code);
  FORERUN_CHECK(size > 0);
  return {static_cast<char32_t>(code), static_cast<size_t>(size)};
}

Character character_before(std::string_view text, size_t offset) {
  --offset;
  while (is_continuation_byte(text[offset])) --offset;
  return character_at(text, offset);
}

bool is_one_character(std::string_view text) {
  return !text.empty() && character_at(text, 0).size == text.size();
}

bool is_space(char32_t code) {
  return within(code, '\t', '\r') || code == 0x85 ||
         has_category(code, UTF8PROC_CATEGORY_ZS, UTF8PROC_CATEGORY_ZP);
}

bool is_number(char32_t code) { return has_category(code, UTF8PROC_CATEGORY_ND, UTF8PROC_CATEGORY_NO); }

bool is_punctuation(char32_t code) {
  return has_category(code, UTF8PROC_CATEGORY_PC, code < 0x80 ? UTF8PROC_CATEGORY_SO : UTF8PROC_CATEGORY_PO);
}

bool is_word(char32_t code) {
  const bool joiner = within(code, 0x200C, 0x200D);
  const bool enclosed_letter = within(code, 0x24B6, 0x24E9) || within(code, 0x1F130, 0x1F149) ||
                               within(code, 0x1F150, 0x1F169) || within(code, 0x1F170, 0x1F189);
  // Letters, marks, decimal digits and letter-like numbers are adjacent categories.
  return has_category(code, UTF8PROC_CATEGORY_LU, UTF8PROC_CATEGORY_NL) ||
         has_category(code, UTF8PROC_CATEGORY_PC, UTF8PROC_CATEGORY_PC) || joiner || enclosed_letter;
}

size_t leading_space(std::string_view text) {
  size_t end = 0;
  while (end < text.size() && is_space(character_at(text, end).code)) end += character_at(text, end).size;
  return end;
}

size_t trailing_space(std::string_view text) {
  size_t begin = text.size();
  while (begin > 0 && is_space(character_before(text, begin).code))
    begin -= character_before(text, begin).size;
  return text.size() - begin;
}

}  // namespace forerun::bpe
