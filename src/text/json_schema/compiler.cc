#include "text/json_schema/compiler.h"

#include <algorithm>

#include "base/fail.h"
#include "text/automaton/regex.h"
#include "text/json_schema/numbers.h"
#include "text/json_schema/strings.h"

namespace forerun::json_schema {
namespace {

using namespace automaton;

constexpr int kMaxNesting = 16;  // deeper values wait in a queue, so a chain of $ref takes no stack
constexpr int kStepsForRootTypes = 1 << 20;

class SchemaCompiler {
 public:
  SchemaCompiler(const Json& root, const CallForm& form, Alphabet& utf8, Alphabet& json, Gaps& gaps,
                 bool takes_any_order)
      : e_(utf8.expressions()),
        utf8_(utf8),
        gaps_(gaps),
        resolver_(root, utf8, gaps),
        style_(form.style),
        values_(form, false, utf8, json),
        arguments_(form, true, utf8, json),
        takes_any_order_(takes_any_order) {}

  Expr compile(const Schemas& schemas) {
    const bool has_parameters =
        style_.kind == Notation::Kind::kTags || style_.kind == Notation::Kind::kPython;
    const Expr start = has_parameters ? parameters(schemas) : value(schemas);
    while (!postponed_.empty()) {
      const Schemas next = std::move(postponed_.back());
      postponed_.pop_back();
      e_.define_rule(known_[next], alternatives(terms(next), kAnyType));
    }
    return start;
  }

 private:
  // Returns the expression for a property's value. The name is null if it is not known.
  using SpellValue = std::function<Expr(const Schemas&, const std::string*)>;

  std::vector<Term> terms(const Schemas& schemas) {
    std::vector<Term> all = resolver_.terms(schemas);
    for (const Term& term : all) {
      if (!resolver_.avoids_excluded(term)) gaps_.insert("a `not`, or a oneOf whose options may overlap");
    }
    return all;
  }

  // Each set of schemas becomes a rule, which is declared before it is compiled so that a $ref can recurse.
  Expr value(const Schemas& schemas) {
    const auto [known, is_new] = known_.try_emplace(schemas);
    if (!is_new) return known->second;
    const Expr declared = known->second = e_.declare_rule();
    if (nesting_ == kMaxNesting) {
      postponed_.push_back(schemas);
      return declared;
    }
    ++nesting_;
    const Expr body = alternatives(terms(schemas), kAnyType);
    --nesting_;
    e_.define_rule(declared, body);
    return known->second = e_.rule(body);
  }

  Expr alternatives(const std::vector<Term>& all, Types wanted) {
    std::vector<Expr> options;
    for (const Term& term : all) {
      const Types types = term.generated_types() & wanted;
      if (const auto constants = valid_constants(term, types)) {
        for (const Json* constant : *constants) options.push_back(values_.constant(*constant));
        continue;
      }
      if ((types & kNull) != 0) options.push_back(values_.constant(nullptr));
      if ((types & kBoolean) != 0)
        options.insert(options.end(), {values_.constant(true), values_.constant(false)});
      if ((types & kNumber) != 0) options.push_back(numbers(term, utf8_, gaps_));
      if ((types & kString) != 0) options.push_back(values_.string(strings(term, values_.alphabet(), gaps_)));
      if ((types & kArray) != 0) options.push_back(array(term));
      if ((types & kObject) != 0)
        options.push_back(
            object(term, values_, [&](const Schemas& own, const std::string*) { return value(own); }));
    }
    return e_.any_of(options);
  }

  // The values of `const` and `enum` that the term's other keywords allow. Nullopt if it has neither.
  std::optional<std::vector<const Json*>> valid_constants(const Term& term, Types types) {
    auto constants = term.constants();
    if (!constants) return constants;
    e_.spend(constants->size());
    Types constrained = 0;
    for (const Json* part : term.parts) constrained |= implied_types(*part);
    if ((constrained & types & (kArray | kObject)) != 0)
      gaps_.insert("keywords beside a const or enum of arrays or objects");
    const Expr text = (types & kString) != 0 ? strings(term, utf8_, gaps_) : kNothing;
    const Expr number = (types & kNumber) != 0 ? numbers(term, utf8_, gaps_) : kNothing;
    const bool takes_any_text = text == e_.repeat(utf8_.any());
    std::erase_if(*constants, [&](const Json* each) {
      if ((type_of(*each) & types) == 0) return true;
      if (each->is_string()) return !takes_any_text && !e_.matches(text, each->get<std::string>());
      return each->is_number() && !e_.matches(number, decimal(*each));
    });
    return constants;
  }

  // Matches the contents of the term's strings, without quotes, whether or not they are constants.
  Expr contents(const Term& term, Alphabet& alphabet) {
    if ((term.allowed_types() & kString) == 0) return kNothing;
    const auto constants = valid_constants(term, kString);
    if (!constants) return strings(term, alphabet, gaps_);
    std::vector<Expr> options;
    for (const Json* each : *constants) options.push_back(alphabet.text(each->get<std::string>()));
    return e_.any_of(options);
  }

  Expr array(const Term& term) {
    const int prefix = static_cast<int>(term.prefix_size());
    const int min = term.lower_bound("minItems");
    int max = term.upper_bound("maxItems");
    if (prefix > 0 && term.item(prefix).empty()) max = std::min(max, std::max(prefix, min));
    if (min > max) return kNothing;
    const int first_repeated = std::min(std::max(prefix, 1), max);
    Expr items = max == 0 ? kNothing
                          : e_.repeat(e_.sequence(values_.separator(), value(term.item(prefix))),
                                      std::max(min - first_repeated, 0),
                                      max == kUnbounded ? max : max - first_repeated);
    for (int index = first_repeated - 1; index >= 0; --index) {
      items = e_.sequence({index > 0 ? values_.separator() : kEmpty, value(term.item(index)), items});
      if (index > 0 && index >= min) items = e_.optional(items);
    }
    return values_.enclose('[', items, min == 0);
  }

  // Matches one additional or pattern property: any that the term does not name.
  Expr other_property(const Term& term, Notation& notation, const SpellValue& spell) {
    Alphabet& alphabet = notation.alphabet();
    std::map<std::string, Expr> patterns;
    for (const Json* listed : term.all("patternProperties")) {
      for (const auto& entry : listed->items())
        patterns[entry.key()] = compile_regex(entry.key(), alphabet, RegexMode::kSearch);
    }
    if (patterns.empty() && !term.is_open()) return kNothing;
    std::vector<Expr> named;
    for (const std::string& name : term.names()) named.push_back(alphabet.text(name));
    const Expr unnamed = e_.all_of({allowed_names(term, alphabet), e_.complement(e_.any_of(named))});

    // Only names that match at most one of the patterns are allowed.
    const auto matching = [&](const std::string* chosen) {
      const auto matches = [&](const std::string& pattern) {
        return chosen != nullptr && pattern == *chosen;
      };
      std::vector<Expr> constraints{unnamed};
      for (const auto& [pattern, names] : patterns)
        constraints.push_back(matches(pattern) ? names : e_.complement(names));
      return e_.sequence(notation.any_key(e_.all_of(constraints)),
                         spell(term.property(nullptr, matches), nullptr));
    };
    std::vector<Expr> options{term.is_open() ? matching(nullptr) : kNothing};
    for (const auto& [pattern, names] : patterns) options.push_back(matching(&pattern));
    return e_.rule(e_.any_of(options));
  }

  Expr allowed_names(const Term& term, Alphabet& alphabet) {
    std::vector<Expr> options;
    for (const Term& each : terms(term.all("propertyNames"))) options.push_back(contents(each, alphabet));
    return e_.any_of(options);
  }

  // zod writes an intersection as an allOf of objects that forbid each other's properties. No value satisfies
  // that, so follow the intent instead. Returns the `additionalProperties: false` entries to ignore.
  Schemas contradictions(const Term& term) {
    Schemas bans = term.all("additionalProperties");
    std::erase_if(bans, [](const Json* each) { return *each != false; });
    const auto is_ban = [&](const Json* each) { return std::ranges::count(bans, each) > 0; };
    for (const std::string& name : bans.size() > 1 ? term.required_names() : std::vector<std::string>()) {
      const auto forbidding = std::ranges::count_if(resolver_.property(term, name), is_ban);
      if (forbidding == 0 || forbidding == std::ssize(bans)) continue;
      gaps_.insert("additionalProperties in combined objects that require what the others forbid");
      return bans;
    }
    return {};
  }

  Expr object(const Term& term, Notation& notation, const SpellValue& spell) {
    const std::vector<std::string> names = term.names();
    const std::vector<std::string> listed = term.required_names();
    const std::set<std::string> required(listed.begin(), listed.end());
    const Expr allowed = term.all("propertyNames").empty() ? kAnything : allowed_names(term, utf8_);
    const Schemas ignored = contradictions(term);
    const Expr other = other_property(term, notation, spell);
    const int min = term.lower_bound("minProperties");
    const int max = term.upper_bound("maxProperties");
    if (min > max) return kNothing;
    // Two additional properties may have the same name, and then count as one.
    if (other != kNothing && min > std::ssize(required) + 1)
      gaps_.insert("a minProperties that needs unnamed properties");

    const auto property_of = [&](const std::string& name) {
      const Expr key = e_.matches(allowed, name) ? notation.key(name) : kNothing;
      Schemas schemas = resolver_.property(term, name);
      for (const Json* each : ignored) std::erase(schemas, each);
      return e_.rule(e_.sequence(key, spell(schemas, &name)));
    };
    if (takes_any_order_ && min == 0 && max == kUnbounded) {
      std::vector<Expr> needed;
      std::vector<Expr> optional;
      for (const std::string& name : names)
        (required.contains(name) ? needed : optional).push_back(property_of(name));
      return in_any_order(needed, optional, other, notation);
    }

    // rest[n] matches what may follow n properties. All counts from `last` on behave alike.
    const int last = std::max(1, std::min<int>(names.size(), max == kUnbounded ? min : max + 1));
    std::vector<Expr> rest(last + 1, kNothing);
    const Expr next_other = e_.sequence(notation.separator(), other);
    for (int count = 1; count <= last; ++count)
      rest[count] = e_.repeat(next_other, std::max(min - count, 0), max == kUnbounded ? max : max - count);
    std::vector<Expr> starts{e_.sequence(other, rest[1])};
    for (auto name = names.rbegin(); name != names.rend(); ++name) {
      const Expr property = property_of(*name);
      const Expr next = e_.sequence(notation.separator(), property);
      const bool is_required = required.contains(*name);
      if (is_required) starts.clear();
      starts.push_back(e_.sequence(property, rest[1]));
      e_.spend(last);
      for (int count = 1; count < last; ++count)
        rest[count] = e_.any_of({e_.sequence(next, rest[count + 1]), is_required ? kNothing : rest[count]});
      rest[last] = e_.sequence(is_required ? next : e_.optional(next), rest[last]);
    }
    return notation.enclose('{', e_.any_of(starts), required.empty() && min == 0);
  }

  // Required properties come in their declared order, so each is sure to occur. The others may come anywhere.
  Expr in_any_order(const std::vector<Expr>& needed, std::vector<Expr> optional, Expr other,
                    Notation& notation) {
    const int most = other == kNothing ? static_cast<int>(optional.size()) : kUnbounded;
    optional.push_back(other);
    const Expr any = e_.rule(e_.any_of(optional));
    const Expr gap = e_.repeat(e_.sequence(notation.separator(), any), 0, most);
    if (needed.empty()) return notation.enclose('{', e_.sequence(any, gap), true);
    std::vector<Expr> parts{e_.repeat(e_.sequence(any, notation.separator()), 0, most)};
    for (const Expr property : needed)
      parts.insert(parts.end(), {parts.size() > 1 ? notation.separator() : kEmpty, property, gap});
    return notation.enclose('{', e_.sequence(parts), false);
  }

  // Matches the arguments of a tool call that has tags or Python's syntax.
  Expr parameters(const Schemas& schemas) {
    const std::vector<Term> all = terms(schemas);
    // The call parser does not know which alternative a call takes, so a name has the types of them all.
    std::map<std::string, Types> types_by_name;
    for (const Term& term : all) {
      for (const std::string& name : term.names()) {
        for (const Term& each : resolver_.terms(resolver_.property(term, name)))
          types_by_name[name] |= each.generated_types();
      }
    }
    std::vector<Expr> options;
    for (const Term& term : all) {
      if ((term.allowed_types() & kObject) == 0) continue;
      if (term.constants()) gaps_.insert("a const or enum for all the arguments of a call that is not JSON");
      options.push_back(object(term, arguments_, [&](const Schemas& own, const std::string* name) {
        if (style_.kind == Notation::Kind::kPython) return value(own);
        if (style_.quotes_strings) return arguments_.parameter(kNothing, value(own), 0, name);
        return parameter(terms(own), name != nullptr ? types_by_name[*name] : 0, name);
      }));
    }
    return e_.any_of(options);
  }

  Expr parameter(const std::vector<Term>& all, Types types, const std::string* name) {
    std::vector<Expr> options;
    for (const Term& term : all) {
      if (term.generated_types() == kAnyType && !term.constants() && term.all("format").empty() &&
          style_.text_type.empty())
        return arguments_.parameter(e_.repeat(utf8_.any()), kNothing, 0, name);
      types |= term.generated_types();
      if ((term.generated_types() & kString) == 0) continue;
      // The call parser trims a string with a pattern, const or enum, so forbid white space at its ends.
      const bool is_trimmed = !term.all("pattern").empty() || term.constants();
      const Expr padded =
          is_trimmed ? compile_regex("^[ \n\t\r]|[ \n\t\r]$", utf8_, RegexMode::kSearch) : kNothing;
      options.push_back(e_.all_of({contents(term, utf8_), e_.complement(padded)}));
    }
    std::vector<Expr> values{alternatives(all, kAnyType & ~kString)};
    // Also allow Python's spellings: chat templates print them, and models imitate that.
    for (const auto& [word, python] : {std::pair("true", "True"), {"false", "False"}, {"null", "None"}}) {
      if (e_.matches(alternatives(all, kBoolean | kNull), word)) values.push_back(e_.literal(python));
    }
    return arguments_.parameter(e_.any_of(options), e_.any_of(values), types, name);
  }

  Expressions& e_;
  Alphabet& utf8_;
  Gaps& gaps_;
  Resolver resolver_;
  const ArgumentStyle& style_;
  Notation values_;
  Notation arguments_;
  bool takes_any_order_;  // optional properties may come in any order
  std::map<Schemas, Expr> known_;
  std::vector<Schemas> postponed_;
  int nesting_ = 0;
};

}  // namespace

Expr compile(const Json& schema, const CallForm& form, Subject subject, Alphabet& utf8, Alphabet& json,
             Gaps& gaps) {
  static const Json object{{"type", "object"}};
  const Schemas root = subject != Subject::kAnswer ? Schemas{&schema, &object} : Schemas{&schema};
  const Expr start =
      SchemaCompiler(schema, form, utf8, json, gaps, subject == Subject::kLooseArguments).compile(root);
  if (start == kNothing) fail("no value satisfies it; check its bounds, types and required properties");
  return start;
}

Types root_types(const Json& schema) {
  Expressions expressions;
  expressions.set_budget(kStepsForRootTypes);
  Alphabet utf8(expressions, Alphabet::Encoding::kUtf8);
  Gaps gaps;
  Types types = 0;
  Resolver resolver(schema, utf8, gaps);
  try {
    for (const Term& term : resolver.terms({&schema})) types |= term.generated_types();
  } catch (const Error&) {
    return kAnyType;  // compile() will report the error
  }
  return types;
}

}  // namespace forerun::json_schema
