#pragma once

#include <string>

#include "text/automaton/alphabet.h"
#include "text/json_schema/keywords.h"
#include "text/reply/call_form.h"
#include "text/reply/mark.h"

namespace forerun::json_schema {

// Builds expressions for keys, strings and constants in one ArgumentStyle, such that the style's
// CallReader parses the same value back.
class Notation {
 public:
  using Expr = automaton::Expr;

  using Kind = ArgumentStyle::Kind;

  // With `is_top_level`, it spells the list of arguments, and otherwise the values in it. The two differ in
  // Python calls and with tags. The form must outlive the notation.
  Notation(const CallForm& form, bool is_top_level, automaton::Alphabet& utf8, automaton::Alphabet& json);

  automaton::Alphabet& alphabet() const { return alphabet_; }  // for the texts and names passed in below
  Expr separator() const { return separator_; }

  Expr string(Expr text);
  Expr constant(const Json& value);
  // Matches a key and the punctuation between it and its value.
  Expr key(const std::string& name);
  Expr any_key(Expr names);
  Expr enclose(char open, Expr entries, bool may_be_empty);

  // Matches a tagged argument after its key: one of the raw `texts` or of the JSON `values`, and the end tag.
  // Texts that would parse as one of `other_types` are excluded. `name` is null if the key is not known.
  Expr parameter(Expr texts, Expr values, Types other_types, const std::string* name);

 private:
  Expr regex(std::string_view pattern);
  Expr written(std::string_view mark) { return regex(written_regex(mark)); }
  void prepare_tags(const CallForm& form);
  Expr padded(Expr texts, Expr json, Expr end);

  const ArgumentStyle& style_;
  Kind kind_;
  automaton::Alphabet& utf8_;
  automaton::Alphabet& alphabet_;
  automaton::Expressions& e_;
  Expr blanks_;
  Expr separator_;
  Expr colon_;
  Expr bare_keys_;
  Expr with_end_mark_;  // texts with a tag or quote at which the call parser would end the value
  Expr with_end_tag_ = automaton::kNothing;  // texts with any end tag
  Expr key_start_ = automaton::kEmpty;       // a tagged argument's mark before its key
  std::string_view key_end_;                 // and after it
};

}  // namespace forerun::json_schema
