#pragma once

#include <string>

#include "text/automaton/alphabet.h"
#include "text/json_schema/keywords.h"

namespace forerun::json_schema {

enum class Style {
  kJson,
  kGemma,  // {key:<|"|>text<|"|>}, with bare keys and no escapes
  kXml,    // <parameter=key> tags, each around a raw string or around JSON
};

// Builds expressions for keys, strings and constants in one Style, such that the style's CallReader parses
// the same value back.
class Notation {
 public:
  using Expr = automaton::Expr;

  Notation(Style style, automaton::Alphabet& utf8, automaton::Alphabet& json);

  automaton::Alphabet& alphabet() const { return alphabet_; }  // for the texts and names passed in below
  Expr separator() const { return separator_; }

  Expr string(Expr text);
  Expr constant(const Json& value);
  // Matches a key and the punctuation between it and its value.
  Expr key(const std::string& name);
  Expr any_key(Expr names);
  Expr enclose(char open, Expr entries, bool may_be_empty);

  // Matches an XML parameter's value and end tag: one of the raw `texts`, or one of the JSON `values`. Texts
  // that would parse as one of `other_types` are excluded.
  Expr parameter(Expr texts, Expr values, Types other_types);

 private:
  Expr regex(std::string_view pattern);

  Style style_;
  automaton::Alphabet& utf8_;
  automaton::Alphabet& alphabet_;
  automaton::Expressions& e_;
  Expr blanks_;
  Expr separator_;
  Expr colon_;
  Expr bare_keys_;
  Expr with_end_mark_;  // texts with a tag or quote at which the call parser would end the value
};

}  // namespace forerun::json_schema
