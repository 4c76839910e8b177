#include "text/reply/schema.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/fail.h"

namespace forerun {
namespace {

constexpr std::size_t kMaxRegexBytes = 8 << 10;

bool has_any(const Json& schema, std::initializer_list<const char*> keys) {
  return std::ranges::any_of(keys, [&](const char* key) { return schema.contains(key); });
}

bool may_be(const Json& schema, const char* type) {
  const Json types = schema.value("type", Json());
  return std::ranges::count(types, Json(type)) > 0;  // a string iterates as a list of one
}

// XGrammar takes a combination or a reference alone. Where the object beside it is spelled out, that counts
// for more.
void find_gaps(Json& schema, std::vector<std::string>& gaps) {
  for (const char* keyword :
       {"not", "if", "dependentRequired", "dependentSchemas", "uniqueItems", "contains"}) {
    if (schema.contains(keyword) && schema[keyword] != false)
      gaps.push_back(fmt::format("the keyword {}", keyword));
  }
  if (has_any(schema, {"pattern", "format"}) && has_any(schema, {"minLength", "maxLength"}))
    gaps.emplace_back("a length beside a pattern or format");
  const bool has_more =
      has_any(schema, {"properties", "required", "items", "pattern", "minLength", "maxLength", "minItems",
                       "maxItems", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"});
  for (const char* keyword : {"$ref", "anyOf", "oneOf", "allOf"}) {
    if (!has_more || !schema.contains(keyword)) continue;
    gaps.push_back(fmt::format("{} together with the keywords beside it", keyword));
    if (schema.contains("properties")) schema.erase(keyword);
  }
}

// XGrammar allows only the members and items that a schema describes.
void open_up(Json& schema, std::vector<std::string>& gaps) {
  if (may_be(schema, "array") && !has_any(schema, {"items", "prefixItems", "unevaluatedItems"}))
    schema["items"] = Json::object();
  if (!may_be(schema, "object") && !schema.contains("properties")) return;
  if (!has_any(schema, {"properties", "patternProperties", "additionalProperties", "unevaluatedProperties"}))
    schema["additionalProperties"] = true;
  const Json others = schema.value("additionalProperties", Json());
  const bool is_small = others.is_object() && others.dump().size() < 256;  // it is copied for each name
  for (const Json& name : schema.value("required", Json())) {
    if (!name.is_string() || !(schema["properties"].is_null() || schema["properties"].is_object())) continue;
    if (schema["properties"].size() > kUntrustedJson.keys)
      fail("a JSON schema requires over {} properties; split it up", kUntrustedJson.keys);
    const bool is_new = schema["properties"]
                            .emplace(name.get<std::string>(), is_small ? Json(others) : Json::object())
                            .second;
    if (is_new && others.is_object() && !is_small)
      gaps.emplace_back("additionalProperties for a required name");
  }
}

// XGrammar matches a pattern with the whole string. That is what a pattern without anchors usually means,
// too.
void extend_pattern(std::string& pattern) {
  check_regex(pattern);
  if (pattern.starts_with('^') == pattern.ends_with('$') || pattern.find('|') != std::string::npos) return;
  pattern = pattern.starts_with('^') ? pattern + ".*" : ".*" + pattern;
}

void adapt(Json& schema, int depth, std::vector<std::string>& gaps) {
  if (schema.is_array()) {
    for (Json& entry : schema) adapt(entry, depth, gaps);
  }
  if (!schema.is_object()) return;
  if (depth > kMaxSchemaDepth)
    fail("a JSON schema nests deeper than {} levels; flatten it with $ref", kMaxSchemaDepth);
  find_gaps(schema, gaps);
  if (schema.value("pattern", Json()).is_string()) extend_pattern(schema["pattern"].get_ref<std::string&>());
  for (const char* key : {"items", "prefixItems", "additionalProperties", "unevaluatedProperties",
                          "unevaluatedItems", "propertyNames", "anyOf", "oneOf", "allOf"}) {
    if (schema.contains(key)) adapt(schema[key], depth + 1, gaps);
  }
  for (const char* key : {"properties", "patternProperties", "$defs", "definitions"}) {
    if (!schema.contains(key) || !schema[key].is_object()) continue;
    for (Json& entry : schema[key]) adapt(entry, depth + 1, gaps);
  }
  open_up(schema, gaps);
}

}  // namespace

void check_regex(std::string_view text) {
  if (text.size() > kMaxRegexBytes)
    fail("a regular expression has {} bytes, and the most is {}; shorten it", text.size(), kMaxRegexBytes);
}

Json adapt_schema(Json schema, std::vector<std::string>& gaps) {
  adapt(schema, 1, gaps);
  return schema;
}

}  // namespace forerun
