#include "text/derive/call_marks.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <utility>

#include "io/blanks.h"
#include "text/derive/lexemes.h"
#include "text/derive/probes.h"
#include "text/reply/json_repair.h"
#include "text/reply/mark.h"

namespace forerun {
namespace {

using Kind = ArgumentStyle::Kind;
constexpr std::size_t kNowhere = std::string_view::npos;

// Replaces the probe's names, keys and ids with fields. A lone 0, 1 or 2 numbers the calls, so it becomes a
// field too.
std::string with_fields(std::string_view text) {
  std::string mark(text);
  for (const auto& [word, field] : {std::pair(probe::kNames[0], kNameField),
                                    {probe::kNames[1], kNameField},
                                    {probe::kTextKey, kKeyField},
                                    {probe::kNumberKey, kKeyField},
                                    {probe::kIds[0], kWordField},
                                    {probe::kIds[1], kWordField}})
    mark = replaced(mark, word, {&field, 1});
  for (std::size_t i = 0; i < mark.size(); ++i) {
    const bool is_alone = (i == 0 || !is_word_byte(mark[i - 1])) && !is_word_byte(mark[i + 1]);
    if (is_alone && is_among(mark[i], "012")) mark[i] = kWordField;
  }
  return mark;
}

// The offset after the bracket that closes the one at `start`, or kNowhere. `json` gets the value.
std::size_t end_of_brackets(std::string_view text, std::size_t start, const ArgumentStyle& style,
                            Json& json) {
  JsonRepair repair({}, style);
  std::string repaired;
  for (std::size_t at = start; at < text.size(); ++at) {
    if (!repair.take(text[at], repaired)) continue;
    json = try_parse_json(repaired);
    return at + 1;
  }
  return kNowhere;
}

// One call in the template's text, from its name or its opening brace to the end of its arguments.
class ProbeCall {
 public:
  ProbeCall(std::string_view text, std::size_t from, std::string_view name)
      : text_(text),
        name_(text.find(name, from)),
        text_key_(text.find(probe::kTextKey, from)),
        value_(text.find(probe::kText, from)),
        number_key_(text.find(probe::kNumberKey, from)),
        number_(text.find(probe::kNumber, from)) {
    if (name_ == kNowhere || number_ == kNowhere ||
        !std::ranges::is_sorted(std::array{text_key_, value_, number_key_, number_}))
      return;
    if (!read_object(from, name) && name_ < text_key_ && !read_brackets()) read_tags();
  }

  bool is_read() const { return end != kNowhere; }

  CallForm form;  // only its head, its style, and the keys and the foot of a JSON call
  std::size_t start = 0;
  std::size_t end = kNowhere;

 private:
  std::string_view between(std::size_t first, std::size_t last) const {
    return text_.substr(first, last - first);
  }
  std::string_view before_value() const { return between(text_key_ + probe::kTextKey.size(), value_); }

  // The offset of the bracket that opens the arguments, or kNowhere.
  std::size_t bracket() const {
    const std::size_t last = text_.find_last_not_of(" \t\r\n\"'", text_key_ - 1);
    return last != kNowhere && is_among(text_[last], "{(") ? last : kNowhere;
  }

  // A JSON call holds the name as a value, perhaps inside an object called `function`.
  bool read_object(std::size_t from, std::string_view name) {
    for (start = text_.find('{', from); start < name_; start = text_.find('{', start + 1)) {
      Json call;
      const std::size_t last = end_of_brackets(text_, start, {}, call);
      if (last == kNowhere || last < std::max(name_, number_) || !call.is_object()) continue;
      for (const auto& [key, value] :
           (call.contains("function") && call["function"].is_object() ? call["function"] : call).items()) {
        if (value == Json(name)) form.name_key = key;
        if (dump_json(value).find(probe::kTextKey) != kNowhere) form.arguments_key = key;
        if (key == probe::kTextKey) form.arguments_key = "arguments";  // the arguments stand beside the name
      }
      if (form.name_key.empty() || form.arguments_key.empty()) break;
      end = last;
      spell_object();
      return true;
    }
    form = {};
    return false;
  }

  // Sets the head and the foot of a JSON call. The grammar needs the name first and the arguments as an
  // object, so a template that writes them otherwise gets a plain head with its own keys.
  void spell_object() {
    Json arguments;
    const std::size_t last =
        bracket() == kNowhere ? kNowhere : end_of_brackets(text_, bracket(), {}, arguments);
    if (name_ < text_key_ && last < end) {
      form.head = with_fields(between(start, bracket()));
      form.foot = with_fields(between(last, end));
    } else {
      form.head = replaced(bare_json_form(form.arguments_key).head, R"("name")", dump_json(form.name_key));
      form.foot = "}";
    }
  }

  bool read_brackets() {
    const std::size_t sign = before_value().find_first_of(":=");
    if (bracket() == kNowhere || bracket() < name_ || sign == kNowhere) return false;
    const std::string_view quote = trimmed(before_value().substr(sign + 1));
    if (text_[bracket()] == '(') {
      form.style.kind = Kind::kPython;
    } else if (quote.size() > 1) {
      form.style = {.kind = Kind::kBareKeys, .quote = std::string(quote)};
    }
    Json arguments;
    start = name_;
    end = end_of_brackets(text_, bracket(), form.style, arguments);
    form.style.quotes_all_values =
        arguments.is_object() && arguments.value(probe::kNumberKey, Json()).is_string();
    form.head = with_fields(between(name_, bracket()));
    return true;
  }

  // Returns the part of a key's tag after the key. If a word in it differs between the string and the number,
  // that word gives the value's type.
  std::string read_key_end() {
    std::string_view text = before_value();
    std::string_view number = between(number_key_ + probe::kNumberKey.size(), number_);
    ArgumentStyle& style = form.style;
    style.quotes_strings = text.ends_with('"') && !number.ends_with('"');
    if (style.quotes_strings) text.remove_suffix(1);
    style.pads_values = text.ends_with('\n');
    text = text.substr(0, text.find_last_not_of(kBlanks) + 1);
    std::size_t first = std::ranges::mismatch(text, number).in1 - text.begin();
    if (first == text.size()) return with_fields(text);
    std::size_t last = first;
    while (first > 0 && is_word_byte(text[first - 1])) --first;
    while (last < text.size() && is_word_byte(text[last])) ++last;
    style.text_type = text.substr(first, last - first);
    return with_fields(text.substr(0, first)) + kWordField + with_fields(text.substr(last));
  }

  // The value's end tag is what follows both values, and the key's tag starts with what precedes both keys.
  void read_tags() {
    form.style.kind = Kind::kTags;
    const std::string key_end = read_key_end();
    const std::size_t text_end = value_ + probe::kText.size() + (form.style.quotes_strings ? 1 : 0);
    const std::size_t number_end = number_ + probe::kNumber.size();
    const std::string middle_text = with_fields(between(text_end, number_key_));
    const std::string rest_text = with_fields(text_.substr(number_end));
    const std::string head_text = with_fields(between(name_, text_key_));
    std::string_view middle = middle_text;
    std::string_view rest = rest_text;
    std::string_view head = head_text;
    const std::string_view value_end = take_common_start(rest, middle);
    const std::string_view key_start = take_common_end(head, middle);
    if (value_end.empty() || key_start.empty() || key_end.empty()) return;
    form.style.value_end = trimmed(value_end);
    form.style.key_tag = std::string(key_start) + kKeyField + key_end;
    form.head = head;
    start = name_;
    end = number_end + with_field(value_end, kKeyField, probe::kNumberKey).size();
  }

  std::string_view text_;
  // The offsets of the name, the string's key and value, and the number's key and value.
  std::size_t name_;
  std::size_t text_key_;
  std::size_t value_;
  std::size_t number_key_;
  std::size_t number_;
};

// Splits the text before a call's name into call_open, the lead, and an id that belongs to the head.
void set_call_start(std::string_view text, CallForm& form) {
  if (const std::size_t field = text.find_first_of(kFields); field != kNowhere) {
    form.head.insert(0, text.substr(field));
    text = text.substr(0, field);
  }
  std::size_t size = form.is_json() ? text.size() : 0;
  for (const std::string_view lexeme : lexemes_of(text)) {
    if (is_tag(lexeme))
      size = std::max(size, std::min(text.find_first_not_of(kBlanks, end_in(text, lexeme)), text.size()));
  }
  form.call_open = text.substr(0, size);
  form.lead = text.substr(size);
  form.lead.erase(0, std::min(form.lead.find_first_not_of(kBlanks), form.lead.size()));
}

// Splits the text after a call's arguments. With tagged arguments, the foot is that text up to its first gap.
void set_call_end(std::string_view text, CallForm& form) {
  if (form.style.kind == Kind::kTags) {
    form.foot = text.substr(0, text.find_first_of(kBlanks, text.find_first_not_of(kBlanks)));
    text.remove_prefix(form.foot.size());
  }
  form.call_close = text;
}

// Takes the brackets of a list off the text around the calls.
bool take_list(std::string_view& before, std::string_view& after) {
  const std::vector<std::string_view> first = lexemes_of(before);
  const std::vector<std::string_view> last = lexemes_of(after);
  if (first.empty() || last.empty() || first.back() != "[" || last.front() != "]") return false;
  before = before.substr(0, start_in(before, first.back()));
  after.remove_prefix(end_in(after, last.front()));
  return true;
}

}  // namespace

// Text that stands before or after both calls is a mark of each call. The rest opens, separates or closes the
// series.
std::optional<CallForm> derive_call_form(std::string_view text) {
  const ProbeCall first(text, 0, probe::kNames[0]);
  if (!first.is_read()) return std::nullopt;
  CallForm form = first.form;
  form.is_single = text.find(probe::kNames[1]) == kNowhere;
  const ProbeCall last = form.is_single ? first : ProbeCall(text, first.end, probe::kNames[1]);
  if (!last.is_read()) return std::nullopt;

  const std::string before_text = with_fields(text.substr(0, first.start));
  const std::string after_text = with_fields(text.substr(last.end));
  std::string_view before = before_text;
  std::string_view after = after_text;
  const bool may_be_list = form.style.kind != Kind::kTags;
  if (form.is_single) {
    form.is_list = may_be_list && take_list(before, after);
    if (form.is_list) {
      form.open = std::exchange(before, {});
      form.close = std::exchange(after, {});
    }
    set_call_end(after, form);
    set_call_start(before, form);
    return form;
  }
  const std::string middle_text = with_fields(text.substr(first.end, last.start - first.end));
  std::string_view middle = middle_text;
  set_call_end(take_common_start(after, middle), form);
  set_call_start(take_common_end(before, middle), form);
  form.is_list = may_be_list && take_list(before, after);
  form.open = before;
  form.separator = middle;
  form.close = after;
  return form;
}

}  // namespace forerun
