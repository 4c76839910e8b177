#include "text/json_schema/notation.h"

#include <fmt/core.h>

#include <nlohmann/json.hpp>

#include "io/blanks.h"
#include "text/automaton/regex.h"

namespace forerun::json_schema {

using namespace automaton;

Notation::Notation(const CallForm& form, bool is_top_level, Alphabet& utf8, Alphabet& json)
    : style_(form.style),
      kind_(is_top_level || style_.kind == Kind::kBareKeys ? style_.kind : Kind::kJson),
      utf8_(utf8),
      alphabet_(kind_ == Kind::kJson ? json : utf8),
      e_(utf8.expressions()) {
  if (kind_ == Kind::kTags) {
    prepare_tags(form);
    return;
  }
  const bool is_python = kind_ == Kind::kPython;
  blanks_ = regex("[ \n\t\r]{0,48}");  // white space is bounded, or a model could write it forever
  separator_ = e_.sequence({blanks_, e_.literal(","), blanks_});
  colon_ = e_.sequence({blanks_, e_.literal(is_python ? "=" : ":"), blanks_});
  bare_keys_ = regex(is_python ? R"([\w.-]+)" : R"([^\s:,{}\[\]"<]+)");
  with_end_mark_ = kind_ == Kind::kBareKeys ? e_.containing(e_.literal(style_.quote)) : kNothing;
}

void Notation::prepare_tags(const CallForm& form) {
  const std::string_view tag = style_.key_tag;
  const std::string_view key_start = tag.substr(0, tag.find(kKeyField));
  key_start_ = written(key_start);
  key_end_ = tag.substr(key_start.size() + 1);
  blanks_ = separator_ = regex("[ \n\t\r]{0,4}");
  colon_ = kEmpty;  // parameter() writes the rest of the key's tag, which may depend on the value
  // The call parser accepts no key over 256 bytes.
  bare_keys_ =
      e_.except(regex(R"([^<>\n]{1,60}|[ -;=?-~]{1,240})"), e_.containing(e_.literal(key_end_.substr(0, 1))));
  std::string end_tags = accepted_regex(style_.value_end);
  for (const std::string_view mark : form.closers()) end_tags += "|" + accepted_regex(mark);
  with_end_tag_ = e_.containing(regex(end_tags));
  // The call parser treats an end tag as part of the value if ordinary text follows it.
  std::string ending =
      fmt::format(R"(({})\s*[<{}])", end_tags, accepted_regex(style_.value_end.substr(0, 1)));
  for (const std::string_view mark : {key_start, trimmed(form.call_open)}) {
    if (style_.pads_values && !mark.empty()) ending += "|" + accepted_regex(mark);
  }
  with_end_mark_ = e_.any_of(
      {e_.containing(regex(ending)), e_.sequence(kAnything, regex(fmt::format(R"(({})\s*)", end_tags)))});
}

Expr Notation::regex(std::string_view pattern) { return compile_regex(pattern, utf8_); }

Expr Notation::string(Expr text) {
  const Expr mark = e_.literal(kind_ == Kind::kBareKeys ? style_.quote : "\"");
  return e_.sequence(
      {mark, kind_ == Kind::kJson ? text : e_.all_of({text, e_.complement(with_end_mark_)}), mark});
}

Expr Notation::constant(const Json& value) {
  if (value.is_structured()) {
    std::vector<Expr> parts;
    for (const auto& entry : value.items()) {
      parts.insert(parts.end(), {parts.empty() ? kEmpty : separator_,
                                 value.is_object() ? key(entry.key()) : kEmpty, constant(entry.value())});
    }
    return enclose(value.is_object() ? '{' : '[', parts.empty() ? kNothing : e_.sequence(parts),
                   parts.empty());
  }
  if (kind_ == Kind::kBareKeys && value.is_string()) {
    const auto& text = value.get_ref<const std::string&>();
    return text.find(style_.quote) == std::string::npos ? e_.literal(style_.quote + text + style_.quote)
                                                        : kNothing;
  }
  if (style_.kind == Kind::kPython && value.is_boolean())
    return e_.any_of({e_.literal(value.dump()), e_.literal(value == true ? "True" : "False")});
  // Gemma's template shows null as None. Models write non-ASCII characters both raw and escaped.
  const bool is_none = (kind_ == Kind::kBareKeys || style_.kind == Kind::kPython) && value.is_null();
  return e_.any_of({e_.literal(value.dump()), e_.literal(is_none ? "None" : value.dump(-1, ' ', true))});
}

Expr Notation::key(const std::string& name) {
  const bool is_bare = kind_ != Kind::kJson && e_.matches(bare_keys_, name);
  if (kind_ == Kind::kTags) return is_bare ? e_.sequence(key_start_, e_.literal(name)) : kNothing;
  return e_.sequence(is_bare ? e_.literal(name) : constant(name), colon_);
}

Expr Notation::any_key(Expr names) {
  if (kind_ == Kind::kJson) return e_.sequence(string(names), colon_);
  const Expr bare = e_.all_of({names, bare_keys_});
  if (kind_ != Kind::kBareKeys) return e_.sequence({key_start_, bare, colon_});
  return e_.sequence(e_.any_of({bare, string(names)}), colon_);
}

Expr Notation::enclose(char open, Expr entries, bool may_be_empty) {
  if (kind_ == Kind::kTags) return may_be_empty ? e_.optional(entries) : entries;
  const Expr inside = e_.sequence(entries, blanks_);
  const std::string_view brackets = kind_ == Kind::kPython ? "()" : open == '{' ? "{}" : "[]";
  return e_.sequence({e_.literal(brackets.substr(0, 1)), blanks_, may_be_empty ? e_.optional(inside) : inside,
                      e_.literal(brackets.substr(1))});
}

Expr Notation::parameter(Expr texts, Expr values, Types other_types, const std::string* name) {
  constexpr std::pair<Types, const char*> kLookalikes[] = {
      {kNull, R"(\s*(null|None)\s*)"},
      {kBoolean, R"(\s*([tT]rue|[fF]alse)\s*)"},
      {kNumber, R"(\s*-?(0|[1-9]\d*)(\.\d+)?([eE][+-]?\d+)?\s*)"},
      {kArray, R"(\s*\[.*\]\s*)"},
      {kObject, R"(\s*\{.*\}\s*)"}};
  std::vector<Expr> ambiguous{with_end_mark_};
  for (const auto& [type, pattern] : kLookalikes) {
    if ((other_types & type) != 0 && style_.text_type.empty()) ambiguous.push_back(regex(pattern));
  }
  // Ban end tags in constrained text: a length or pattern could leave no room for the text that must follow.
  if (texts != e_.repeat(utf8_.any())) ambiguous.push_back(with_end_tag_);
  texts = e_.all_of({texts, e_.complement(e_.any_of(ambiguous))});

  const Expr json = e_.except(values, with_end_mark_);
  const auto with_key = [&](std::string_view mark) {
    return name != nullptr ? with_field(mark, kKeyField, *name) : std::string(mark);
  };
  const Expr end = written(with_key(style_.value_end));
  const Expr any_type = written(with_key(key_end_));
  if (style_.text_type.empty()) return e_.sequence(any_type, padded(texts, json, end));
  const Expr text_type = written(with_field(with_key(key_end_), kWordField, style_.text_type));
  return e_.any_of(
      {e_.sequence(text_type, padded(texts, kNothing, end)),
       e_.sequence(e_.all_of({any_type, e_.complement(text_type)}), padded(kNothing, json, end))});
}

// With padded values, the call parser drops one newline at each end, so a text that has one there needs the
// enclosing newline. After a value that began on its own line, it expects a newline before or after the end
// tag.
Expr Notation::padded(Expr texts, Expr json, Expr end) {
  if (!style_.pads_values) return e_.sequence(e_.any_of({texts, json}), end);
  const Expr newline = e_.literal("\n");
  const Expr open_start = e_.complement(e_.sequence(regex("\r?\n"), kAnything));
  const Expr open_end = e_.complement(e_.sequence(kAnything, newline));
  const auto value = [&](Expr start, Expr finish) {
    return e_.any_of({e_.all_of({texts, start, finish}), json});
  };
  return e_.any_of({e_.sequence({newline, value(kAnything, kAnything), newline, end}),
                    e_.sequence({newline, value(kAnything, open_end), end, newline}),
                    e_.sequence({value(open_start, kAnything), newline, end}),
                    e_.sequence(value(open_start, open_end), end)});
}

}  // namespace forerun::json_schema
