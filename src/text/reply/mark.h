#pragma once

#include <string>
#include <string_view>

// A mark is fixed text that a model writes around its tool calls or its reasoning, such as <tool_call> or
// <invoke name="NAME">. A blank in a mark matches any white space or none, and so does the gap between two
// tags. The control characters below stand for a mark's fields.
namespace forerun {

inline constexpr char kNameField = '\1';  // a tool's name
inline constexpr char kKeyField = '\2';   // an argument's name
inline constexpr char kWordField = '\3';  // a call's id or number, or an argument's type
inline constexpr std::string_view kFields = "\1\2\3";

struct MarkMatch {
  enum class State { kNone, kPartial, kWhole };  // with kPartial, more text may complete the mark

  State state = State::kNone;
  std::size_t size = 0;   // with kWhole, the bytes of the text that the mark covers
  std::string_view name;  // the first name or key
  std::string_view word;  // the last word

  bool is_none() const { return state == State::kNone; }
  bool is_partial() const { return state == State::kPartial; }
  bool is_whole() const { return state == State::kWhole; }
};

// Matches `mark` against the start of `text`. An empty mark matches nothing. A mark that ends in a blank
// needs one there, and a mark that ends in a field is whole only when a byte follows the field.
MarkMatch match_mark(std::string_view mark, std::string_view text);

// A regex for the ways in which constrained decoding may write `mark`. match_mark() accepts them all.
std::string written_regex(std::string_view mark);
// A regex for all the texts that match_mark() accepts.
std::string accepted_regex(std::string_view mark);

// `text` with every `from` replaced by `to`.
std::string replaced(std::string_view text, std::string_view from, std::string_view to);
inline std::string with_field(std::string_view mark, char field, std::string_view text) {
  return replaced(mark, {&field, 1}, text);
}

// Whether a byte may be part of an id, or may start a tool's name.
bool is_word_byte(char byte);

}  // namespace forerun
