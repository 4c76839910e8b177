#pragma once

#include <deque>
#include <functional>
#include <map>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <vector>

#include "text/automaton/alphabet.h"
#include "text/json_schema/keywords.h"

namespace forerun::json_schema {

// A $ref is a URI, so its pointer may have escapes such as %20.
std::string percent_decoded(std::string text);

// Schemas that all apply to one value.
using Schemas = std::vector<const Json*>;

// One alternative of a schema in disjunctive normal form. Its parts' $ref, allOf, anyOf and oneOf are
// resolved, so only their other keywords count.
struct Term {
  Schemas parts;
  Schemas rivals;  // that a value must not match: a `not`, or the other options of a oneOf

  std::vector<const Json*> all(const char* name) const;  // the values of a keyword
  // The tightest of the parts' bounds, such as minLength and maxLength.
  int lower_bound(const char* name) const;
  int upper_bound(const char* name) const;

  Types allowed_types() const;
  // An answer keeps to the types that the keywords are about, where no part names a type.
  Types written_types() const;
  // What all of its `const` and `enum` allow, if it has any.
  std::optional<std::vector<const Json*>> constants() const;

  std::vector<std::string> required_names() const;
  // Those of `properties` in their order, and then the other required ones.
  std::vector<std::string> names() const;
  // Whether an answer gets properties that are neither named nor match a pattern.
  bool is_open() const;
  // For a property that is named, if `name` is not null, or else matches exactly the patterns that `matches`.
  Schemas property(const std::string* name, const std::function<bool(const std::string&)>& matches) const;

  std::size_t prefix_size() const;
  Schemas item(std::size_t index) const;
};

// Resolves the references and combinations of one schema.
class Resolver {
 public:
  // `alphabet` is UTF-8's. The work is charged to its expressions.
  Resolver(const Json& root, automaton::Alphabet& alphabet, Gaps& gaps)
      : root_(root), alphabet_(alphabet), gaps_(gaps) {}

  std::vector<Term> terms(const Schemas& schemas, int depth = 0);
  Schemas property(const Term& term, const std::string& name);
  // Whether no value that an answer may have for the term can match a rival. It errs towards no.
  bool avoids_rivals(const Term& term);

 private:
  const std::vector<Term>& expand(const Json& schema, int depth);
  std::vector<Term> options(const Json& list, bool is_exclusive, int depth);
  std::vector<Term> product(const std::vector<Term>& left, const std::vector<Term>& right);
  void add_unevaluated(const Json& schema, Term& term);
  const Json& resolve(const std::string& reference);
  const Json* find_anchor(const Json& schema, const std::string& reference);
  bool are_apart(const Term& written, const Term& rival, int depth);

  const Json& root_;
  automaton::Alphabet& alphabet_;
  Gaps& gaps_;
  std::map<const Json*, std::vector<Term>> expanded_;
  std::deque<Json> made_;  // schemas that stand for a keyword
};

}  // namespace forerun::json_schema
