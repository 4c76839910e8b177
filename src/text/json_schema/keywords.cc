#include "text/json_schema/keywords.h"

#include <cmath>
#include <map>
#include <nlohmann/json.hpp>

#include "base/fail.h"
#include "io/fields.h"

namespace forerun::json_schema {
namespace {

constexpr Types kSchema = kObject | kBoolean;

struct Keyword {
  Types value;           // the types that the keyword's own value may have
  Types applies_to = 0;  // the types of instance that it constrains
};

// Looks a keyword up among those that are enforced. Keywords are intersected, so each holds regardless of the
// others. Where that fails, as for a oneOf whose options overlap, the enforcing code reports a gap.
const Keyword* enforced(std::string_view name, const Json& value) {
  static const std::map<std::string_view, Keyword> all{{"type", {kString | kArray}},
                                                       {"nullable", {kBoolean}},
                                                       {"const", {kAnyType}},
                                                       {"enum", {kArray}},
                                                       {"$ref", {kString}},
                                                       {"allOf", {kArray}},
                                                       {"anyOf", {kArray}},
                                                       {"oneOf", {kArray}},
                                                       {"not", {kSchema}},
                                                       {"discriminator", {kObject | kString}},
                                                       {"minimum", {kNumber, kNumber}},
                                                       {"maximum", {kNumber, kNumber}},
                                                       {"exclusiveMinimum", {kNumber | kBoolean, kNumber}},
                                                       {"exclusiveMaximum", {kNumber | kBoolean, kNumber}},
                                                       {"multipleOf", {kNumber, kNumber}},
                                                       {"minLength", {kInteger, kString}},
                                                       {"maxLength", {kInteger, kString}},
                                                       {"pattern", {kString, kString}},
                                                       {"format", {kString}},
                                                       {"items", {kSchema | kArray, kArray}},
                                                       {"prefixItems", {kArray, kArray}},
                                                       {"additionalItems", {kSchema, kArray}},
                                                       {"unevaluatedItems", {kSchema, kArray}},
                                                       {"minItems", {kInteger, kArray}},
                                                       {"maxItems", {kInteger, kArray}},
                                                       {"properties", {kObject, kObject}},
                                                       {"patternProperties", {kObject, kObject}},
                                                       {"additionalProperties", {kSchema, kObject}},
                                                       {"unevaluatedProperties", {kSchema, kObject}},
                                                       {"propertyNames", {kSchema, kObject}},
                                                       {"required", {kArray, kObject}},
                                                       {"minProperties", {kInteger, kObject}},
                                                       {"maxProperties", {kInteger, kObject}}};
  const auto found = all.find(name);
  return found != all.end() && (found->second.value & type_of(value)) != 0 ? &found->second : nullptr;
}

// Annotations say nothing about which values are valid.
bool is_annotation(std::string_view name) {
  static const std::set<std::string_view> core{"$anchor", "$comment",    "$defs",       "$id",
                                               "$schema", "$vocabulary", "definitions", "id"};
  static const std::set<std::string_view> metadata{
      "contentEncoding", "contentMediaType", "contentSchema", "default", "deprecated",
      "description",     "examples",         "readOnly",      "title",   "writeOnly"};
  static const std::set<std::string_view> extensions{
      "enumDescriptions",    "enumNames", "errorMessage",     "example", "externalDocs",
      "markdownDescription", "name",      "propertyOrdering", "strict",  "xml"};
  return core.contains(name) || metadata.contains(name) || extensions.contains(name) ||
         name.starts_with("x-");
}

}  // namespace

Types type_of(const Json& value) {
  if (value.is_number()) return std::floor(value.get<double>()) == value.get<double>() ? kInteger : kFraction;
  if (value.is_structured()) return value.is_array() ? kArray : kObject;
  return value.is_string() ? kString : value.is_boolean() ? kBoolean : kNull;
}

Types declared_types(const Json& schema) {
  static const std::map<std::string, Types> names{
      {"null", kNull},     {"boolean", kBoolean}, {"integer", kInteger}, {"number", kNumber},
      {"string", kString}, {"array", kArray},     {"object", kObject}};
  const Json* listed = keyword(schema, "type");
  if (listed == nullptr) return kAnyType;
  const Json* nullable = keyword(schema, "nullable");
  Types types = nullable != nullptr && *nullable == true ? kNull : 0;
  for (const Json& name : *listed) {  // a string iterates as a list of one
    const auto found = name.is_string() ? names.find(name.get<std::string>()) : names.end();
    if (found == names.end()) fail("{} is not a JSON type; use one such as \"string\"", quote(name));
    types |= found->second;
  }
  return types;
}

Types implied_types(const Json& schema) {
  Types types = 0;
  for (auto entry = schema.begin(); entry != schema.end(); ++entry) {
    if (const Keyword* known = enforced(entry.key(), *entry)) types |= known->applies_to;
  }
  return types;
}

const Json* keyword(const Json& schema, const char* name) {
  const auto found = schema.find(name);
  return found != schema.end() && enforced(name, *found) != nullptr ? &*found : nullptr;
}

void find_gaps(const Json& schema, Gaps& gaps) {
  for (auto entry = schema.begin(); entry != schema.end(); ++entry) {
    const std::string& name = entry.key();
    if (enforced(name, *entry) != nullptr || is_annotation(name)) continue;
    const bool is_no_op = entry->is_null() || (name == "uniqueItems" && *entry == false);
    if (!is_no_op) gaps.insert(fmt::format("the keyword {}", quote(name)));
  }
}

}  // namespace forerun::json_schema
