#pragma once

#include <string>

#include "text/automaton/alphabet.h"
#include "text/json_schema/keywords.h"

namespace forerun::json_schema {

enum class Style {
  kJson,
  kGemma,  // {key:<|"|>text<|"|>}, with bare keys and no escapes
  kXml,    // <parameter=key> tags, each around a string as it is or around JSON
};

// Spells keys, strings and constants in one style, such that the style's call reader gets the same value
// back.
class Notation {
 public:
  using Expr = automaton::Expr;

  Notation(Style style, automaton::Alphabet& utf8, automaton::Alphabet& json);

  automaton::Alphabet& alphabet() const { return alphabet_; }  // of the texts that the rest takes
  Expr blanks() const { return blanks_; }
  Expr separator() const { return separator_; }

  Expr string(Expr text);
  Expr constant(const Json& value);
  // A key and what leads from it to the value.
  Expr key(const std::string& name);
  Expr any_key(Expr names);
  Expr enclose(char open, Expr entries, bool may_be_empty);

  // What follows an XML key, up to its end tag: one of `texts`, or one of `values` in JSON. A text must not
  // read as one of `other_types`.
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
  Expr with_marks_;  // the texts that a reader would cut short
};

}  // namespace forerun::json_schema
