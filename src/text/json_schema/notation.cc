#include "text/json_schema/notation.h"

#include <nlohmann/json.hpp>

#include "text/automaton/regex.h"
#include "text/reply/call_reader.h"

namespace forerun::json_schema {

using namespace automaton;

Notation::Notation(Style style, Alphabet& utf8, Alphabet& json)
    : style_(style), utf8_(utf8), alphabet_(style == Style::kJson ? json : utf8), e_(utf8.expressions()) {
  const bool is_xml = style == Style::kXml;
  // White space is bounded, or a model could write it forever.
  blanks_ = regex(is_xml ? "[ \n\t\r]{0,4}" : "[ \n\t\r]{0,48}");
  separator_ = is_xml ? blanks_ : e_.sequence({blanks_, e_.literal(","), blanks_});
  colon_ = is_xml ? e_.literal(">") : e_.sequence({blanks_, e_.literal(":"), blanks_});
  // The XML call parser accepts no tag over 256 bytes.
  bare_keys_ = regex(is_xml ? R"([^<>\n]{1,60}|[ -;=?-~]{1,240})" : R"([^\s:,{}\[\]"<]+)");
  // The XML call parser treats an end tag as part of the value if ordinary text follows it.
  with_end_mark_ =
      is_xml ? e_.any_of(
                   {e_.containing(regex(R"(<parameter=|<tool_call>|</(parameter|function|tool_call)>\s*<)")),
                    e_.sequence(kAnything, regex(R"(</(parameter|function|tool_call)>\s*)"))})
             : e_.containing(e_.literal(kGemmaQuote));
}

Expr Notation::regex(std::string_view pattern) { return compile_regex(pattern, utf8_); }

Expr Notation::string(Expr text) {
  const Expr mark = e_.literal(style_ == Style::kJson ? "\"" : kGemmaQuote);
  return e_.sequence(
      {mark, style_ == Style::kJson ? text : e_.all_of({text, e_.complement(with_end_mark_)}), mark});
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
  if (style_ == Style::kGemma && value.is_string()) {
    const auto& text = value.get_ref<const std::string&>();
    return text.find(kGemmaQuote) == std::string::npos
               ? e_.literal(std::string(kGemmaQuote).append(text).append(kGemmaQuote))
               : kNothing;
  }
  // Gemma's template shows null as None. Models write non-ASCII characters both raw and escaped.
  const bool is_none = style_ == Style::kGemma && value.is_null();
  return e_.any_of({e_.literal(value.dump()), e_.literal(is_none ? "None" : value.dump(-1, ' ', true))});
}

Expr Notation::key(const std::string& name) {
  const bool is_bare = style_ != Style::kJson && e_.matches(bare_keys_, name);
  if (style_ == Style::kXml) return is_bare ? e_.literal("<parameter=" + name + ">") : kNothing;
  return e_.sequence(is_bare ? e_.literal(name) : constant(name), colon_);
}

Expr Notation::any_key(Expr names) {
  if (style_ == Style::kJson) return e_.sequence(string(names), colon_);
  const Expr bare = e_.all_of({names, bare_keys_});
  if (style_ == Style::kXml) return e_.sequence({e_.literal("<parameter="), bare, colon_});
  return e_.sequence(e_.any_of({bare, string(names)}), colon_);
}

Expr Notation::enclose(char open, Expr entries, bool may_be_empty) {
  if (style_ == Style::kXml) return may_be_empty ? e_.optional(entries) : entries;
  const Expr inside = e_.sequence(entries, blanks_);
  return e_.sequence({e_.literal({&open, 1}), blanks_, may_be_empty ? e_.optional(inside) : inside,
                      e_.literal(open == '{' ? "}" : "]")});
}

Expr Notation::parameter(Expr texts, Expr values, Types other_types) {
  constexpr std::pair<Types, const char*> kLookalikes[] = {
      {kNull, R"(\s*(null|None)\s*)"},
      {kBoolean, R"(\s*([tT]rue|[fF]alse)\s*)"},
      {kNumber, R"(\s*-?(0|[1-9]\d*)(\.\d+)?([eE][+-]?\d+)?\s*)"},
      {kArray, R"(\s*\[.*\]\s*)"},
      {kObject, R"(\s*\{.*\}\s*)"}};
  std::vector<Expr> ambiguous{with_end_mark_};
  for (const auto& [type, pattern] : kLookalikes) {
    if ((other_types & type) != 0) ambiguous.push_back(regex(pattern));
  }
  // Ban end tags in constrained text: a length or pattern could leave no room for the text that must follow.
  if (texts != e_.repeat(utf8_.any()))
    ambiguous.push_back(e_.containing(regex("</(parameter|function|tool_call)>")));
  texts = e_.all_of({texts, e_.complement(e_.any_of(ambiguous))});

  // The call parser drops one newline at each end, so a text that has one there needs the enclosing newline.
  // After a value that began on its own line, the parser expects a newline before or after the end tag.
  const Expr newline = e_.literal("\n");
  const Expr end = e_.literal("</parameter>");
  const Expr json = e_.except(values, with_end_mark_);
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
