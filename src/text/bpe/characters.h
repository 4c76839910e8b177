#pragma once

#include <string_view>

// Unicode helpers. Every text must be valid UTF-8, and every offset must be on a character boundary.
namespace forerun::bpe {

struct Character {
  char32_t code;
  size_t size;  // in bytes
};

Character character_at(std::string_view text, size_t offset);
Character character_before(std::string_view text, size_t offset);
bool is_one_character(std::string_view text);

// The classes that `tokenizers` uses outside its regular expressions.
bool is_space(char32_t code);        // Unicode's White_Space
bool is_number(char32_t code);       // category N
bool is_punctuation(char32_t code);  // category P, and the symbols of ASCII
bool is_word(char32_t code);         // \w as Unicode Technical Standard 18 defines it

// The size in bytes of the white space at one end.
size_t leading_space(std::string_view text);
size_t trailing_space(std::string_view text);

}  // namespace forerun::bpe
