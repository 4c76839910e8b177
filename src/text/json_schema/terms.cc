#include "text/json_schema/terms.h"

#include <algorithm>
#include <utility>

#include "base/fail.h"
#include "io/fields.h"
#include "text/automaton/regex.h"

namespace forerun::json_schema {
namespace {

constexpr int kMaxChain = 128;     // nested $ref and combinators with no property or item between them
constexpr int kMaxTagDepth = 3;    // how deep to look for the property that tells a oneOf's options apart
constexpr int kStepsPerTerm = 16;  // the budget charged for allocating a term
constexpr int kKeysPerStep = 16;   // finding a key takes linear time

// A canonical string, equal for values that JSON Schema considers equal.
std::string identity(const Json& value) {
  if (value.is_number_float() && type_of(value) == kInteger)
    return fmt::format("{:.0f}", value.get<double>() + 0.0);
  if (!value.is_structured()) return dump_json(value);
  std::vector<std::string> entries;
  for (const auto& entry : value.items()) entries.push_back(dump_json(entry.key()) + identity(entry.value()));
  std::ranges::sort(entries);
  std::string joined = value.type_name();
  for (const std::string& entry : entries) joined += entry + ",";
  return joined + ";";
}

std::set<std::string> identities(const std::vector<const Json*>& values) {
  std::set<std::string> all;
  for (const Json* value : values) all.insert(identity(*value));
  return all;
}

// The schemas of a tuple's leading items: `prefixItems`, or in draft 4 an array under `items`.
const Json* prefix_of(const Json& schema) {
  const Json* items = keyword(schema, "items");
  return items != nullptr && items->is_array() ? items : keyword(schema, "prefixItems");
}

const Json* later_items_of(const Json& schema) {
  const Json* items = keyword(schema, "items");
  return items != nullptr && items->is_array() ? keyword(schema, "additionalItems") : items;
}

int as_count(const Json& value) {
  return static_cast<int>(std::clamp<double>(value.get<double>(), -1, automaton::kUnbounded));
}

}  // namespace

std::string percent_decoded(std::string text) {
  for (std::size_t at = 0; (at = text.find('%', at)) != std::string::npos; ++at) {
    const std::string digits = text.substr(at + 1, 2);
    if (digits.size() == 2 && digits.find_first_not_of("0123456789abcdefABCDEF") == std::string::npos)
      text.replace(at, 3, 1, static_cast<char>(std::stoi(digits, nullptr, 16)));
  }
  return text;
}

std::vector<const Json*> Term::all(const char* name) const {
  std::vector<const Json*> values;
  for (const Json* part : parts) {
    if (const Json* value = keyword(*part, name)) values.push_back(value);
  }
  return values;
}

int Term::lower_bound(const char* name) const {
  int bound = 0;
  for (const Json* value : all(name)) bound = std::max(bound, as_count(*value));
  return bound;
}

int Term::upper_bound(const char* name) const {
  int bound = automaton::kUnbounded;
  for (const Json* value : all(name)) bound = std::min(bound, as_count(*value));
  return bound;
}

Types Term::allowed_types() const {
  Types types = kAnyType;
  for (const Json* part : parts) types &= declared_types(*part);
  const auto values = constants();
  if (!values) return types;
  Types listed = 0;
  for (const Json* value : *values) listed |= type_of(*value);
  return types & listed;
}

Types Term::generated_types() const {
  const Types allowed = allowed_types();
  Types implied = 0;
  for (const Json* part : parts) implied |= implied_types(*part);
  return allowed == kAnyType && implied != 0 ? implied : allowed;
}

std::optional<std::vector<const Json*>> Term::constants() const {
  std::optional<std::vector<const Json*>> common;
  const auto narrow = [&](std::vector<const Json*> values) {
    if (common) {
      const std::set<std::string> before = identities(*common);
      std::erase_if(values, [&](const Json* value) { return !before.contains(identity(*value)); });
    }
    common = std::move(values);
  };
  for (const Json* value : all("const")) narrow({value});
  for (const Json* list : all("enum")) {
    std::vector<const Json*> values;
    for (const Json& value : *list) values.push_back(&value);
    narrow(std::move(values));
  }
  return common;
}

std::vector<std::string> Term::required_names() const {
  std::vector<std::string> found;
  for (const Json* list : all("required")) {
    for (const Json& name : *list) {
      if (!name.is_string()) fail("required lists {}; give it the names of properties", quote(name));
      found.push_back(name.get<std::string>());
    }
  }
  return found;
}

std::vector<std::string> Term::names() const {
  std::vector<std::string> found;
  std::set<std::string> seen;
  const auto add = [&](const std::string& name) {
    if (seen.insert(name).second) found.push_back(name);
  };
  for (const Json* properties : all("properties")) {
    for (const auto& entry : properties->items()) add(entry.key());
  }
  for (const std::string& name : required_names()) add(name);
  return found;
}

bool Term::is_open() const {
  const std::vector<const Json*> others = all("additionalProperties");
  if (!others.empty()) return std::ranges::none_of(others, [](const Json* each) { return *each == false; });
  const auto is_empty = [](const Json* each) { return each->empty(); };
  return std::ranges::all_of(all("properties"), is_empty) &&
         std::ranges::all_of(all("patternProperties"), is_empty);
}

Schemas Term::property(const std::string* name,
                       const std::function<bool(const std::string&)>& matches) const {
  Schemas found;
  for (const Json* part : parts) {
    const std::size_t before = found.size();
    if (const Json* named = keyword(*part, "properties"); named != nullptr && name != nullptr) {
      if (const auto entry = named->find(*name); entry != named->end()) found.push_back(&*entry);
    }
    if (const Json* patterns = keyword(*part, "patternProperties")) {
      for (const auto& entry : patterns->items()) {
        if (matches(entry.key())) found.push_back(&entry.value());
      }
    }
    const Json* others = keyword(*part, "additionalProperties");
    if (others != nullptr && found.size() == before) found.push_back(others);
  }
  return found;
}

std::size_t Term::prefix_size() const {
  std::size_t size = 0;
  for (const Json* part : parts) {
    if (const Json* prefix = prefix_of(*part)) size = std::max(size, prefix->size());
  }
  return size;
}

Schemas Term::item(std::size_t index) const {
  Schemas found;
  for (const Json* part : parts) {
    const Json* prefix = prefix_of(*part);
    const Json* schema =
        prefix != nullptr && index < prefix->size() ? &(*prefix)[index] : later_items_of(*part);
    if (schema != nullptr) found.push_back(schema);
  }
  return found;
}

std::vector<Term> Resolver::terms(const Schemas& schemas, int depth) {
  std::vector<Term> all(1);
  for (const Json* schema : schemas) all = product(all, expand(*schema, depth + 1));
  return all;
}

std::vector<Term> Resolver::product(const std::vector<Term>& left, const std::vector<Term>& right) {
  std::vector<Term> all;
  for (const Term& first : left) {
    for (const Term& second : right) {
      Term& term = all.emplace_back(first);
      for (const auto list : {&Term::parts, &Term::excluded}) {
        e_.spend(kStepsPerTerm + (first.*list).size() + (second.*list).size());
        const std::set<const Json*> seen((first.*list).begin(), (first.*list).end());
        for (const Json* schema : second.*list) {
          if (!seen.contains(schema)) (term.*list).push_back(schema);
        }
      }
    }
  }
  return all;
}

const std::vector<Term>& Resolver::expand(const Json& schema, int depth) {
  if (const auto found = expanded_.find(&schema); found != expanded_.end()) return found->second;
  if (schema.is_boolean()) return expanded_[&schema] = std::vector<Term>(schema == true ? 1 : 0);
  if (!schema.is_object()) fail("{} stands where a schema should; give an object", quote(schema));
  if (depth > kMaxChain)
    fail("a $ref leads back to itself, or through over {} schemas; shorten the chain", kMaxChain);
  find_gaps(schema, gaps_);
  const auto id = schema.find("$id");
  if (&schema != &root_ && id != schema.end() && id->is_string() &&
      !id->get<std::string>().starts_with('#')) {
    const std::string text = dump_json(schema);
    e_.spend(text.size());
    if (text.find(R"("$ref":"#)") != std::string::npos)
      gaps_.insert("a $ref that is relative to a nested $id");
  }

  // Properties come in the order in which the schema mentions them.
  std::vector<Term> all(1);
  bool is_combined = false;
  for (const auto& entry : schema.items()) {
    const std::string& name = entry.key();
    if (name == "properties") all = product(all, {Term{.parts = {&schema}}});
    if (name != "$ref" && name != "allOf" && name != "anyOf" && name != "oneOf") continue;
    const Json* value = keyword(schema, name.c_str());
    if (value == nullptr) continue;
    is_combined = true;
    if (name == "$ref") {
      all = product(all, expand(resolve(value->get<std::string>()), depth + 1));
    } else if (name == "allOf") {
      for (const Json& member : *value) all = product(all, expand(member, depth + 1));
    } else {
      all = product(all, options(*value, name == "oneOf", depth + 1));
    }
  }
  Term own{.parts = {&schema}};
  if (const Json* forbidden = keyword(schema, "not")) {
    if (*forbidden == true || *forbidden == Json::object()) all.clear();
    own.excluded.push_back(forbidden);
  }
  // Require the discriminator: one with a default is not listed as required, but parsing the union needs it.
  const Json* tag = keyword(schema, "discriminator");
  if (is_combined && tag != nullptr && tag->contains("propertyName"))
    own.parts.push_back(
        &synthesized_.emplace_back(Json{{"required", Json::array({tag->at("propertyName")})}}));
  all = product(all, {own});
  for (Term& term : all) add_unevaluated(schema, term);
  // OpenAPI writes an optional reference as {"allOf": [{"$ref": ...}], "nullable": true}.
  if (const Json* nullable = keyword(schema, "nullable");
      is_combined && nullable != nullptr && *nullable == true)
    all.push_back({.parts = {&schema, &synthesized_.emplace_back(Json{{"type", "null"}})}});
  return expanded_[&schema] = std::move(all);
}

std::vector<Term> Resolver::options(const Json& list, bool is_exclusive, int depth) {
  // Distinct constants cannot overlap, so skip the pairwise check. MCP servers write titled enums that way.
  std::set<std::string> seen;
  const auto is_new_constant = [&](const Json& option) {
    return option.contains("const") && seen.insert(identity(option["const"])).second;
  };
  is_exclusive = is_exclusive && !std::all_of(list.begin(), list.end(), is_new_constant);
  std::vector<Term> all;
  for (const Json& option : list) {
    Term others;
    for (std::size_t i = 0; is_exclusive && i < list.size(); ++i) {
      if (&list[i] != &option) others.excluded.push_back(&list[i]);
    }
    for (Term& term : product(expand(option, depth), {others})) all.push_back(std::move(term));
  }
  return all;
}

// Restates unevaluatedProperties as additionalProperties next to all the properties of the term's parts, and
// unevaluatedItems as `items` after their prefixItems.
void Resolver::add_unevaluated(const Json& schema, Term& term) {
  const auto add = [&](Json made) {
    e_.spend(made.dump().size());
    term.parts.push_back(&synthesized_.emplace_back(std::move(made)));
  };
  if (const Json* rest = keyword(schema, "unevaluatedProperties");
      rest != nullptr && term.all("additionalProperties").empty()) {
    Json made{{"additionalProperties", *rest}};
    for (const char* name : {"properties", "patternProperties"}) {
      for (const Json* listed : term.all(name)) {
        for (const auto& entry : listed->items()) made[name][entry.key()] = true;
      }
    }
    add(std::move(made));
  }
  if (const Json* rest = keyword(schema, "unevaluatedItems"); rest != nullptr && term.item(SIZE_MAX).empty())
    add({{"prefixItems", Json::array_t(term.prefix_size(), true)}, {"items", *rest}});
}

const Json& Resolver::resolve(const std::string& reference) {
  if (reference == "#" || reference.starts_with("#/")) {
    try {
      return root_.at(Json::json_pointer(percent_decoded(reference.substr(1))));
    } catch (const Json::exception&) {
      fail("the $ref {} leads nowhere; define it", quote(reference));
    }
  }
  const Json* found = find_anchor(root_, reference);
  if (found == nullptr) fail("the $ref {} leads out of the schema; put it under $defs", quote(reference));
  return *found;
}

const Json* Resolver::find_anchor(const Json& schema, const std::string& reference) {
  e_.spend(1);
  if (!schema.is_structured()) return nullptr;
  const bool is_fragment = reference.starts_with('#');
  const auto has = [&](const char* key, const std::string& name) {
    return schema.contains(key) && schema[key] == name;
  };
  if (has("$id", reference) || (is_fragment && has("$anchor", reference.substr(1)))) return &schema;
  for (const Json& child : schema) {
    if (const Json* found = find_anchor(child, reference)) return found;
  }
  return nullptr;
}

Schemas Resolver::property(const Term& term, const std::string& name) {
  e_.spend(term.parts.size());
  for (const Json* listed : term.all("properties")) e_.spend(listed->size() / kKeysPerStep);
  return term.property(&name, [&](const std::string& pattern) {
    return e_.matches(compile_regex(pattern, alphabet_, automaton::RegexMode::kSearch), name);
  });
}

bool Resolver::avoids_excluded(const Term& term) {
  return std::ranges::all_of(term.excluded, [&](const Json* schema) {
    return std::ranges::all_of(expand(*schema, 0),
                               [&](const Term& other) { return are_disjoint(term, other, 0); });
  });
}

bool Resolver::are_disjoint(const Term& written, const Term& forbidden, int depth) {
  const auto own = written.constants();
  const auto theirs = forbidden.constants();
  e_.spend(kStepsPerTerm + (own ? own->size() : 0) + (theirs ? theirs->size() : 0));
  const Types shared = written.generated_types() & forbidden.allowed_types();
  if (shared == 0) return true;
  if (own && theirs) {
    const std::set<std::string> taken = identities(*theirs);
    return std::ranges::none_of(*own, [&](const Json* value) { return taken.contains(identity(*value)); });
  }
  if (own || shared != kObject || depth == kMaxTagDepth) return false;

  // Two objects are disjoint if either requires a property that has no value valid in both.
  std::vector<std::string> present = forbidden.required_names();
  for (std::string& name : written.required_names()) present.push_back(std::move(name));
  const std::vector<std::string> names = written.names();
  e_.spend(present.size() + names.size());
  const bool has_others = written.is_open() || !written.all("patternProperties").empty();
  return std::ranges::any_of(present, [&](const std::string& name) {
    if (!has_others && std::ranges::count(names, name) == 0) return true;
    const std::vector<Term> others = terms(property(forbidden, name));
    return std::ranges::all_of(terms(property(written, name)), [&](const Term& term) {
      return std::ranges::all_of(others,
                                 [&](const Term& other) { return are_disjoint(term, other, depth + 1); });
    });
  });
}

}  // namespace forerun::json_schema
