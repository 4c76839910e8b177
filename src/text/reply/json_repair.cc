#include "text/reply/json_repair.h"

#include <algorithm>
#include <cctype>
#include <nlohmann/json.hpp>

#include "text/reply/scanning.h"

namespace forerun {
namespace {

// Whether `text` starts with a key and one of `signs`, or with one of the `ends` of an object. Nullopt until
// there is enough text to tell.
std::optional<bool> starts_member(std::string_view text, std::string_view signs, std::string_view ends) {
  constexpr std::size_t kLongestKey = 256;
  const auto undecided = text.size() > kLongestKey ? std::optional(true) : std::nullopt;
  std::size_t at = text.find_first_not_of(kBlanks);
  if (at == std::string_view::npos) return undecided;
  if (is_among(text[at], ends)) return true;
  if (const char quote = text[at]; is_among(quote, "\"'")) {
    for (++at; at < text.size() && text[at] != quote;) at += text[at] == '\\' ? 2 : 1;
    ++at;
  } else {
    while (at < text.size() && (std::isalnum(static_cast<unsigned char>(text[at])) != 0 || text[at] == '_'))
      ++at;
  }
  at = text.find_first_not_of(kBlanks, at);
  return at == std::string_view::npos ? undecided : std::optional(is_among(text[at], signs));
}

}  // namespace

bool JsonRepair::take(char byte, std::string& json) {
  if (closers_.empty() && place_ == Place::kAfterValue) return true;  // replayed bytes may follow the value
  if (quote_.empty()) {
    take_structure(as_json(byte), json);
  } else if (is_after_quote_) {
    take_after_quote(byte, json);
  } else {
    take_string(byte, json);
  }
  return closers_.empty();
}

std::string JsonRepair::flush() {
  std::string json;
  while (is_after_quote_) end_string(json);
  json += gap_;
  append_escaped(json, word_ + held_);
  gap_ = word_ = held_ = "";
  return json;
}

// Python's argument list is an object, and a tuple is a list.
char JsonRepair::as_json(char byte) const {
  if (!is_python_) return byte;
  if (byte == '(' && word_.empty()) return closers_.empty() ? '{' : '[';
  if (byte == ')' && std::ranges::count(word_, '(') <= std::ranges::count(word_, ')')) return closers_.back();
  return byte == '=' && (place_ == Place::kAfterKey || (!word_.empty() && expects_key())) ? ':' : byte;
}

void JsonRepair::take_structure(char byte, std::string& json) {
  if (!word_.empty()) {
    const bool ends = is_among(byte, ",}\n") || byte == closers_.back() || (byte == ':' && expects_key());
    if (!ends) return take_word(byte, json);
    write_word(json);
  }
  if (std::exchange(expects_second_brace_, false) && byte == '}') return;
  if (is_blank(byte)) {
    if (!respaces_) gap_ += byte;
  } else if (byte == '{' && expects_key() && place_ == Place::kBeforeItem && gap_.empty()) {
    doubled_depths_.push_back(closers_.size());  // Qwen2.5's template shows braces doubled
  } else if (byte == '}') {
    while (closers_.size() > 1 && closers_.back() == ']') close_bracket(json);
    close_bracket(json);
  } else if (byte == ']') {
    if (closers_.back() == ']') close_bracket(json);
  } else if (byte == ',') {
    write_missing_value(json);
    if (place_ == Place::kAfterValue) gap_ += respaces_ ? ", " : ",";
    place_ = Place::kBeforeItem;
  } else if (byte == ':' && place_ == Place::kAfterKey) {
    json += std::exchange(gap_, {}) + (respaces_ ? ": " : ":");
    place_ = Place::kBeforeValue;
  } else if (byte == '"' || byte == '\'') {
    begin_string(byte == '"' ? "\"" : "'", json);
  } else if ((byte == '{' || byte == '[') && !expects_key()) {
    begin_item(json);
    json += byte;
    closers_ += byte == '{' ? '}' : ']';
    place_ = Place::kBeforeItem;
  } else {
    take_word(byte, json);
  }
}

void JsonRepair::take_word(char byte, std::string& json) {
  word_ += byte;
  if (word_ == raw_quote_) {
    word_.clear();
    return begin_string(raw_quote_, json);
  }
  for (const std::string_view tag : end_tags_) {
    if (tag.empty() || !word_.ends_with(tag)) continue;
    end_tag_ = tag;
    word_.resize(word_.size() - tag.size());
    if (!word_.empty()) write_word(json);
    while (!closers_.empty()) close_bracket(json);
    return;
  }
}

void JsonRepair::take_string(char byte, std::string& json) {
  if (quote_ != raw_quote_ && (!held_.empty() || byte == '\\')) return take_escape(byte, json);
  if (byte != quote_[held_.size()]) append_escaped(json, std::exchange(held_, {}));
  if (byte != quote_[held_.size()]) {
    string_.last = byte;
    if (is_among(byte, "([{")) ++string_.open_brackets;
    if (is_among(byte, ")]}") && string_.open_brackets > 0) --string_.open_brackets;
    return append_escaped(json, {&byte, 1});
  }
  held_ += byte;
  is_after_quote_ = held_ == quote_;
}

// A backslash that begins no valid escape is a literal one, as in a regex or a Windows path.
void JsonRepair::take_escape(char byte, std::string& json) {
  constexpr std::string_view kPair = R"(\uXXXX\uXXXX)";
  constexpr std::size_t kUnit = kPair.size() / 2;
  const auto replace = [&](std::size_t count, std::string_view text) {
    const std::string rest = std::exchange(held_, {}).substr(count);
    json += text;
    for (const char each : rest) take(each, json);
  };
  const char wanted = kPair[held_.size()];
  held_ += byte;
  if (held_.size() == 2 && is_among(byte, R"("\/bfnrt)")) {
    json += std::exchange(held_, {});
  } else if (held_ == R"(\')") {
    replace(2, "'");
  } else if (wanted == 'X' ? std::isxdigit(static_cast<unsigned char>(byte)) == 0 : byte != wanted) {
    held_.size() > kUnit ? replace(kUnit, R"(\ufffd)") : replace(1, R"(\\)");
  } else if (held_.size() % kUnit == 0) {
    // JSON parsers refuse a lone surrogate.
    const int block = std::stoi(held_.substr(held_.size() - 4), nullptr, 16) & 0xFC00;
    const bool is_second = held_.size() > kUnit;
    if (is_second != (block == 0xDC00)) return replace(kUnit, R"(\ufffd)");
    if (block != 0xD800) json += std::exchange(held_, {});
  }
}

// Whether a quote ends its string, judging by the text `after` it. Nullopt until there is enough to tell.
std::optional<bool> JsonRepair::quote_closes(std::string_view after) const {
  const std::size_t next = after.find_first_not_of(kBlanks);
  if (next == std::string_view::npos) return std::nullopt;
  const char byte = after[next];
  const bool is_in_object = closers_.back() == '}';
  // Outside brackets, an inner quote may lack its partner, as in "music of the '90s".
  if (string_.is_in_quotation && (string_.open_brackets > 0 || (byte == ',' && !is_in_object))) return false;
  if (place_ == Place::kAfterKey) return true;
  const bool holds_code = quote_.size() == 1 && (string_.open_brackets > 0 || string_.has_inner_quote);
  if (byte == ',' && is_in_object && holds_code)
    return starts_member(after.substr(next + 1), is_python_ ? ":=" : ":", is_python_ ? "})<" : "}<");
  // A Python keyword argument may follow without its comma.
  if (is_python_ && closers_.size() == 1 && !holds_code &&
      std::isalpha(static_cast<unsigned char>(byte)) != 0)
    return starts_member(after, "=", "");
  const bool lacks_comma = byte == quote_[0] && next > 0;
  return is_among(byte, ",}<") || byte == closers_.back() || (is_python_ && byte == ')') || lacks_comma;
}

void JsonRepair::take_after_quote(char byte, std::string& json) {
  held_ += byte;
  if (is_blank(byte)) return;
  const std::optional<bool> closes = quote_closes(std::string_view(held_).substr(quote_.size()));
  if (!closes) return;
  if (*closes) return end_string(json);
  const std::string after = std::exchange(held_, {}).substr(quote_.size());
  append_escaped(json, quote_);
  const bool opens = quote_.size() == 1 && !is_blank(after[0]) && is_among(string_.last, " \n([{=,:");
  string_.is_in_quotation = !string_.is_in_quotation && opens;
  string_.has_inner_quote = true;
  string_.last = quote_.back();
  is_after_quote_ = false;
  for (const char each : after) take(each, json);
}

void JsonRepair::end_string(std::string& json) {
  const std::string after = std::exchange(held_, {}).substr(quote_.size());
  json += '"';
  quote_ = {};
  is_after_quote_ = false;
  for (const char each : after) take(each, json);
}

bool JsonRepair::expects_key() const {
  return closers_.ends_with('}') && (place_ == Place::kBeforeItem || place_ == Place::kAfterValue);
}

void JsonRepair::begin_item(std::string& json) {
  if (place_ == Place::kAfterValue) json += ',';
  if (place_ == Place::kAfterKey) json += ':';
  json += std::exchange(gap_, {});
  place_ = expects_key() ? Place::kAfterKey : Place::kAfterValue;
}

void JsonRepair::begin_string(std::string_view quote, std::string& json) {
  begin_item(json);
  json += '"';
  quote_ = quote;
  string_ = {};
}

void JsonRepair::write_word(std::string& json) {
  std::string word = std::exchange(word_, {});
  const std::string blanks = split_off_blanks(word);
  begin_item(json);
  const std::string_view scalar = place_ == Place::kAfterKey ? "" : json_scalar(word);
  json += scalar.empty() ? dump_json(word) : std::string(scalar);
  if (!respaces_) gap_ = blanks;
}

void JsonRepair::write_missing_value(std::string& json) {
  if (place_ != Place::kAfterKey && place_ != Place::kBeforeValue) return;
  begin_item(json);
  json += "null";
}

void JsonRepair::close_bracket(std::string& json) {
  write_missing_value(json);
  if (!is_among(',', gap_)) json += gap_;
  gap_.clear();
  json += closers_.back();
  expects_second_brace_ = std::erase(doubled_depths_, closers_.size()) > 0;
  closers_.pop_back();
  place_ = Place::kAfterValue;
}

Json parse_repaired(std::string_view text) {
  const std::size_t first = text.find_first_not_of(kBlanks);
  if (first == std::string_view::npos || !is_among(text[first], "{[")) return Json::value_t::discarded;
  JsonRepair repair;
  std::string json;
  std::size_t last = first;
  while (last < text.size() && !repair.take(text[last], json)) ++last;
  if (last != text.find_last_not_of(kBlanks)) return Json::value_t::discarded;
  return try_parse_json(json);
}

std::string_view json_scalar(std::string_view word) {
  if (word == "true" || word == "True") return "true";
  if (word == "false" || word == "False") return "false";
  if (word == "null" || word == "None") return "null";
  const bool is_number =
      word.find_first_not_of("0123456789+-.eE") == std::string_view::npos && Json::accept(word);
  return is_number ? word : "";
}

}  // namespace forerun
