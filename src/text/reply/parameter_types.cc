#include "text/reply/parameter_types.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <utility>

#include "io/blanks.h"
#include "text/json_schema/terms.h"
#include "text/reply/json_repair.h"

namespace forerun::parameter {
namespace {

// The value of `key`, or a JSON null if it is absent or `schema` is not an object.
const Json& keyword(const Json& schema, const std::string& key) {
  static const Json absent;
  const auto found = schema.find(key);
  return found == schema.end() ? absent : *found;
}

Types named_types(const Json& name) {
  constexpr std::pair<std::string_view, Types> kNames[] = {
      {"null", kNull},   {"boolean", kBoolean}, {"integer", kInteger},    {"number", kInteger | kFraction},
      {"array", kArray}, {"object", kObject},   {"string", kWord | kText}};
  for (const auto& [each, types] : kNames) {
    if (name.is_string() && name.get_ref<const std::string&>() == each) return types;
  }
  return kAny;
}

Types types_like(const Json& value) { return named_types(value.type_name()) & ~kText; }

// The types that a schema allows by itself, ignoring $ref, allOf, anyOf and oneOf.
Types own_types(const Json& schema) {
  Types types = 0;
  for (const Json& name : keyword(schema, "type")) types |= named_types(name);  // a string is a list of one
  Types listed = schema.contains("const") ? types_like(schema["const"]) : 0;
  for (const Json& value : keyword(schema, "enum")) listed |= types_like(value);
  if (listed != 0) return types == 0 ? listed : types & listed;
  if (types == 0) types = schema.contains("properties") ? kObject : schema.contains("items") ? kArray : kAny;
  return schema.contains("pattern") ? types & ~kText : types;
}

// Finds a parameter's types. It visits each subschema once, so $ref cycles are safe.
class TypeSearch {
 public:
  TypeSearch(const Json& root, const std::string& key, const EarlierValues& earlier)
      : root_(root), key_(key), earlier_(earlier) {}

  // What a subschema describes: the arguments object, one option of a union of those, or the parameter.
  enum class Subject { kArguments, kOption, kValue };

  // Nullopt if the schema says nothing of the parameter, and 0 if no value can satisfy it.
  std::optional<Types> visit(const Json& schema, Subject subject, int depth) {
    constexpr int kDeepest = 128;
    const auto [entry, is_new] = found_.try_emplace({&schema, subject});
    if (!is_new || depth > kDeepest) return entry->second;
    std::optional<Types> types =
        subject == Subject::kValue ? own_types(schema) : declared(schema, subject, depth);
    const auto narrow = [&](std::optional<Types> other) {
      if (other) types = types.value_or(kAny) & *other;
    };
    if (const Json* target = referent(schema)) narrow(visit(*target, subject, depth + 1));
    for (const Json& part : keyword(schema, "allOf")) narrow(visit(part, subject, depth + 1));
    for (const char* key : {"anyOf", "oneOf"}) {
      Types either = 0;
      for (const Json& option : keyword(schema, key))
        either |=
            visit(option, subject == Subject::kValue ? subject : Subject::kOption, depth + 1).value_or(0);
      if (either != 0) narrow(either);
    }
    if (types && subject == Subject::kValue && keyword(schema, "nullable") == true) *types |= kNull;
    return entry->second = types;
  }

 private:
  std::optional<Types> declared(const Json& schema, Subject subject, int depth) {
    const Json& properties = keyword(schema, "properties");
    if (subject == Subject::kOption && has_other_tag(properties)) return 0;
    if (properties.contains(key_)) return visit(properties[key_], Subject::kValue, depth + 1);
    const Json& others = keyword(schema, "additionalProperties");
    return others.is_object() && !others.empty() ? visit(others, Subject::kValue, depth + 1) : std::nullopt;
  }

  bool has_other_tag(const Json& properties) const {
    for (const auto& [key, property] : properties.items()) {
      const auto earlier = earlier_.find(key);
      const Json& tags = keyword(property, property.contains("const") ? "const" : "enum");
      const auto differs = [&](const Json& tag) { return tag.is_string() && tag != Json(earlier->second); };
      if (earlier != earlier_.end() && !tags.empty() && std::all_of(tags.begin(), tags.end(), differs))
        return true;
    }
    return false;
  }

  const Json* referent(const Json& schema) const {
    const Json& reference = keyword(schema, "$ref");
    if (!reference.is_string()) return nullptr;
    try {
      return &root_.at(
          Json::json_pointer(json_schema::percent_decoded(reference.get<std::string>().erase(0, 1))));
    } catch (const Json::exception&) {
      return nullptr;  // a non-strict tool's schema may be broken; the type is then guessed from the value
    }
  }

  const Json& root_;
  const std::string& key_;
  const EarlierValues& earlier_;
  std::map<std::pair<const Json*, Subject>, std::optional<Types>> found_;
};

Types scalar_type(std::string_view json) {
  if (json == "null") return kNull;
  if (json == "true" || json == "false") return kBoolean;
  return json.find_first_of(".eE") == std::string_view::npos ? kInteger : kFraction;
}

}  // namespace

std::optional<Types> types_of(const Json& schema, const std::string& key, const EarlierValues& earlier) {
  const auto types = TypeSearch(schema, key, earlier).visit(schema, TypeSearch::Subject::kArguments, 0);
  return types == Types{0} ? kAny : types;
}

bool is_surely_text(std::string_view start, Types types) {
  if ((types & kText) == 0) return false;
  if ((types & ~(kText | kWord)) == 0) return true;
  const std::string_view word = trimmed(start);
  if (word.starts_with('{')) return (types & kObject) == 0;
  if (word.starts_with('[')) return (types & kArray) == 0;
  for (const std::string_view constant : {"true", "True", "false", "False", "null", "None"}) {
    if (constant.starts_with(word)) return false;
  }
  return word.find_first_not_of("0123456789+-.eE") != std::string_view::npos;
}

std::string to_json(const std::string& text, Types types) {
  const std::string_view word = trimmed(text);
  const bool takes_string = (types & (kText | kWord)) != 0;
  // A number is copied as text, since a double may not hold all its digits.
  if (const std::string_view scalar = json_scalar(word);
      !scalar.empty() && (!takes_string || (types & scalar_type(scalar)) != 0))
    return std::string(scalar);
  const bool is_nested = word.starts_with('{') || word.starts_with('[');
  const Json value = is_nested && !takes_string ? parse_repaired(word) : try_parse_json(word);
  if (!value.is_discarded() && (!takes_string || (is_nested && (types & types_like(value)) != 0)))
    return dump_json(value);
  return dump_json((types & (kText | kWord)) == kWord ? std::string(word) : text);
}

}  // namespace forerun::parameter
