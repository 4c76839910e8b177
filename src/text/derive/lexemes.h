#pragma once

#include <string_view>
#include <vector>

// Compares the texts that a chat template writes, in whole lexemes and regardless of white space. A lexeme is
// a tag such as <tool_call> or [THINK], a bracket, a comma, a mark's field, or a run of other visible bytes.
namespace forerun {

std::vector<std::string_view> lexemes_of(std::string_view text);
bool is_tag(std::string_view lexeme);

// These remove the lexemes that both texts start or end with, and return what `first` lost.
std::string_view take_common_start(std::string_view& first, std::string_view& second);
std::string_view take_common_end(std::string_view& first, std::string_view& second);

// These return `text` without `part`, if it starts or ends with all of it, and otherwise unchanged.
std::string_view without_start(std::string_view text, std::string_view part);
std::string_view without_end(std::string_view text, std::string_view part);

// The offset of `part`, which must be a view into `text`, and of its end.
inline std::size_t start_in(std::string_view text, std::string_view part) {
  return part.data() - text.data();
}
inline std::size_t end_in(std::string_view text, std::string_view part) {
  return start_in(text, part) + part.size();
}

}  // namespace forerun
