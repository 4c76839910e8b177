#include "text/reply/json_repair.h"

#include <cctype>
#include <nlohmann/json.hpp>

#include "text/reply/call_reader.h"

namespace forerun {

bool JsonRepair::take(char byte, std::string& json) {
  if (quote_.empty()) {
    take_structure(byte, json);
  } else if (is_after_quote_) {
    take_after_quote(byte, json);
  } else {
    take_string(byte, json);
  }
  return closers_.empty();
}

void JsonRepair::flush(std::string& json) {
  json += gap_;
  if (is_after_quote_) {
    json += '"';
  } else {
    append_escaped(json, word_ + held_);
  }
  gap_ = word_ = held_ = "";
}

void JsonRepair::take_structure(char byte, std::string& json) {
  if (!word_.empty()) {
    const bool ends = is_among(byte, ",}\n") || byte == closers_.back() || (byte == ':' && expects_key());
    if (!ends) return take_word(byte, json);
    write_word(json);
  }
  if (is_blank(byte)) {
    if (!is_gemma_) gap_ += byte;
  } else if (byte == '}') {
    while (closers_.size() > 1 && closers_.back() == ']') close_bracket(json);
    close_bracket(json);
  } else if (byte == ']') {
    if (closers_.back() == ']') close_bracket(json);
  } else if (byte == ',') {
    write_missing_value(json);
    if (place_ == Place::kAfterValue) gap_ += is_gemma_ ? ", " : ",";
    place_ = Place::kBeforeItem;
  } else if (byte == ':' && place_ == Place::kAfterKey) {
    json += std::exchange(gap_, {}) + (is_gemma_ ? ": " : ":");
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
  if (is_gemma_ && word_ == kGemmaQuote) {
    word_.clear();
    return begin_string(kGemmaQuote, json);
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
  if (quote_ != kGemmaQuote && (!held_.empty() || byte == '\\')) return take_escape(byte, json);
  if (byte != quote_[held_.size()]) append_escaped(json, std::exchange(held_, {}));
  if (byte != quote_[held_.size()]) {
    last_in_string_ = byte;
    return append_escaped(json, {&byte, 1});
  }
  held_ += byte;
  is_after_quote_ = held_ == quote_;
}

// A backslash that begins no escape stands for itself, as in a regex or a path.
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
    // Parsers refuse half of a surrogate pair.
    const int block = std::stoi(held_.substr(held_.size() - 4), nullptr, 16) & 0xFC00;
    const bool is_second = held_.size() > kUnit;
    if (is_second != (block == 0xDC00)) return replace(kUnit, R"(\ufffd)");
    if (block != 0xD800) json += std::exchange(held_, {});
  }
}

// A quote closes a value only if what follows can follow a value, and it closes no inner quotation.
void JsonRepair::take_after_quote(char byte, std::string& json) {
  if (is_blank(byte)) return held_.push_back(byte);
  const bool has_blanks = held_.size() > quote_.size();
  const bool lacks_comma = byte == quote_[0] && has_blanks;
  const bool fits =
      place_ == Place::kAfterKey || is_among(byte, ",}<") || byte == closers_.back() || lacks_comma;
  if (fits && !is_in_quotation_) {
    json += '"';
    if (!is_gemma_) gap_ = held_.substr(quote_.size());
    quote_ = {};
  } else {
    append_escaped(json, held_);
    is_in_quotation_ =
        !is_in_quotation_ && quote_.size() == 1 && !has_blanks && is_among(last_in_string_, " \n([{=,:");
    last_in_string_ = held_.back();
  }
  held_.clear();
  is_after_quote_ = false;
  take(byte, json);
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
  last_in_string_ = ' ';
}

void JsonRepair::write_word(std::string& json) {
  std::string word = std::exchange(word_, {});
  const std::string blanks = split_off_blanks(word);
  begin_item(json);
  const std::string_view scalar = place_ == Place::kAfterKey ? "" : json_scalar(word);
  json += scalar.empty() ? dump_json(word) : std::string(scalar);
  if (!is_gemma_) gap_ = blanks;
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
  closers_.pop_back();
  place_ = Place::kAfterValue;
}

Json parse_repaired(std::string_view text) {
  const std::size_t first = text.find_first_not_of(kReplyBlanks);
  if (first == std::string_view::npos || !is_among(text[first], "{[")) return Json::value_t::discarded;
  JsonRepair repair;
  std::string json;
  std::size_t last = first;
  while (last < text.size() && !repair.take(text[last], json)) ++last;
  if (last != text.find_last_not_of(kReplyBlanks)) return Json::value_t::discarded;
  return try_parse_json(json);
}

void append_escaped(std::string& json, std::string_view text) {
  for (const char byte : text) {
    if (static_cast<unsigned char>(byte) >= ' ' && byte != '"' && byte != '\\') {
      json += byte;
    } else {
      const std::string quoted = dump_json(std::string{byte});
      json.append(quoted, 1, quoted.size() - 2);
    }
  }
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
