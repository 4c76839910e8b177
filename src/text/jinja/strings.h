#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

// Python's str operations on valid UTF-8. Searching needs no decoding: no match begins inside a code point.
namespace forerun::jinja {

std::u32string decode(std::string_view text);
std::string encode(std::u32string_view points);
int64_t count_code_points(std::string_view text);

// Like std::string's find() and rfind(). Those are quadratic at worst, so these charge each partial match.
size_t find_text(std::string_view text, std::string_view part, size_t from = 0);
size_t find_last_text(std::string_view text, std::string_view part);

bool is_space(char32_t point);
bool is_printable(char32_t point);
bool is_letter(char32_t point);
bool is_digit(char32_t point);

enum class Side { kLeft, kRight, kBoth };
// Removes the code points in `*points`, or white space if it is null.
std::string_view strip(std::string_view text, Side side, const std::string* points = nullptr);

// Splits at `*separator`, or at runs of white space if it is null. A negative `limit` means no limit.
std::vector<std::string> split(std::string_view text, const std::string* separator, int64_t limit, Side from);
std::vector<std::string> split_lines(std::string_view text, bool keep_ends);

enum class Case { kLower, kUpper, kCapitalized, kTitle };
std::string change_case(std::string_view text, Case to);
// Whether there are cased letters and all of them have that case: kLower or kUpper.
bool has_case(std::string_view text, Case wanted);

}  // namespace forerun::jinja
