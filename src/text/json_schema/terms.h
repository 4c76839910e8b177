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
  Schemas excluded;  // schemas that the value must not match: a `not`, or the other options of a oneOf

  std::vector<const Json*> all(const char* name) const;  // the keyword's value in each part that has it
  // The tightest of the parts' bounds, such as minLength and maxLength.
  int lower_bound(const char* name) const;
  int upper_bound(const char* name) const;

  Types allowed_types() const;
  // The types to generate: allowed_types(), or if no part restricts those, the types its keywords apply to.
  Types generated_types() const;
  // The values that all of its `const` and `enum` allow. Nullopt if it has neither keyword.
  std::optional<std::vector<const Json*>> constants() const;

  std::vector<std::string> required_names() const;
  // The names in `properties`, in order, and then the other required names.
  std::vector<std::string> names() const;
  // Whether to generate additional properties, which are neither named nor match a pattern.
  bool is_open() const;
  // The schemas that apply to a property. `name` is null for an unnamed one; `matches` tests it on a pattern.
  Schemas property(const std::string* name, const std::function<bool(const std::string&)>& matches) const;

  std::size_t prefix_size() const;
  Schemas item(std::size_t index) const;
};

// Expands the $ref, allOf, anyOf and oneOf of one schema into Terms.
class Resolver {
 public:
  // `alphabet` must have the kUtf8 encoding. The work is charged to the budget of its Expressions.
  Resolver(const Json& root, automaton::Alphabet& alphabet, Gaps& gaps)
      : root_(root), alphabet_(alphabet), e_(alphabet.expressions()), gaps_(gaps) {}

  std::vector<Term> terms(const Schemas& schemas, int depth = 0);
  Schemas property(const Term& term, const std::string& name);
  // Whether no value generated for the term can match a schema in `excluded`. False when unsure.
  bool avoids_excluded(const Term& term);

 private:
  const std::vector<Term>& expand(const Json& schema, int depth);
  std::vector<Term> options(const Json& list, bool is_exclusive, int depth);
  std::vector<Term> product(const std::vector<Term>& left, const std::vector<Term>& right);
  void add_unevaluated(const Json& schema, Term& term);
  const Json& resolve(const std::string& reference);
  const Json* find_anchor(const Json& schema, const std::string& reference);
  bool are_disjoint(const Term& written, const Term& forbidden, int depth);

  const Json& root_;
  automaton::Alphabet& alphabet_;
  automaton::Expressions& e_;
  Gaps& gaps_;
  std::map<const Json*, std::vector<Term>> expanded_;
  std::deque<Json> synthesized_;  // schemas that restate a keyword, such as `nullable`
};

}  // namespace forerun::json_schema
