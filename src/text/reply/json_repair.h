#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "io/files.h"
#include "text/reply/argument_style.h"

namespace forerun {

// Rewrites an object or a list that a model writes into valid JSON, a byte at a time. Valid JSON passes
// unchanged. It repairs raw control characters, unknown escapes and unescaped quotes in strings; single
// quotes, bare words and Python's constants; doubled braces; missing and trailing commas; and brackets that
// are still open at an end tag.
class JsonRepair {
 public:
  // It also reads the other styles that have brackets, and gives their output standard spacing. The end tags
  // and the style must outlive it.
  explicit JsonRepair(std::vector<std::string_view> end_tags = {}, const ArgumentStyle& style = {})
      : end_tags_(std::move(end_tags)),
        raw_quote_(style.quote),
        is_python_(style.kind == ArgumentStyle::Kind::kPython),
        respaces_(style.kind != ArgumentStyle::Kind::kJson) {}

  // Appends to `json`, and returns whether the value has ended. The first byte must be an opening bracket.
  bool take(char byte, std::string& json);
  // Returns what is held back of a truncated value, and leaves it unfinished.
  std::string flush();
  // The end tag that ended the value, if any.
  std::string_view end_tag() const { return end_tag_; }

 private:
  enum class Place { kBeforeItem, kAfterKey, kBeforeValue, kAfterValue };

  char as_json(char byte) const;
  void take_structure(char byte, std::string& json);
  void take_word(char byte, std::string& json);
  void take_string(char byte, std::string& json);
  void take_escape(char byte, std::string& json);
  void take_after_quote(char byte, std::string& json);
  std::optional<bool> quote_closes(std::string_view after) const;
  void end_string(std::string& json);
  bool expects_key() const;
  void begin_item(std::string& json);
  void begin_string(std::string_view quote, std::string& json);
  void write_word(std::string& json);
  void write_missing_value(std::string& json);
  void close_bracket(std::string& json);

  std::vector<std::string_view> end_tags_;
  std::string_view raw_quote_;  // if not empty, the mark on both sides of a string without escapes
  bool is_python_;
  bool respaces_;
  Place place_ = Place::kBeforeItem;
  std::string closers_;     // the closing bracket of each open object and list
  std::string gap_;         // blanks and a comma, held until an item follows them
  std::string word_;        // an unquoted key or value, held until it ends
  std::string_view quote_;  // the open string's quote; empty outside strings
  std::string held_;        // in a string: an escape, or what may be its closing quote and the bytes after it
  bool is_after_quote_ = false;
  struct {
    char last = ' ';
    int open_brackets = 0;
    bool has_inner_quote = false;
    bool is_in_quotation = false;            // inside unescaped inner quotes, as in print("a", b)
  } string_;                                 // the open string, so far
  std::vector<std::size_t> doubled_depths_;  // the depths of the open objects that began with {{
  bool expects_second_brace_ = false;
  std::string_view end_tag_;
};

// Repairs and parses `text`, which must be exactly one object or list. Otherwise the result is_discarded().
Json parse_repaired(std::string_view text);

// The JSON for a number or a constant, also one of Python's. Empty if the word is neither.
std::string_view json_scalar(std::string_view word);

}  // namespace forerun
