#include "protocol/grammar_fields.h"

#include <nlohmann/json.hpp>
#include <vector>

#include "base/fail.h"

namespace forerun {
namespace {

constexpr const char* kAnyObject = R"({"type": "object", "additionalProperties": true})";

void add_schema(const Fields& fields, const std::string& key, std::vector<Grammar>& found) {
  const Json* schema = fields.find(key);
  if (schema == nullptr) return;
  if (!schema->is_object() && !schema->is_string()) fields.refuse(key, "a JSON schema");
  found.push_back({.text = schema->is_string() ? schema->get<std::string>() : schema->dump()});
}

void add_response_format(const Fields& format, std::vector<Grammar>& found) {
  const std::string type = format.required_text("type");
  if (type == "json_object") {
    add_schema(format, "schema", found);
    if (found.empty()) found.push_back({.text = kAnyObject});
  } else if (type == "json_schema") {
    const Fields named = format.object("json_schema").value_or(format);
    add_schema(named, "schema", found);
    if (found.empty()) named.refuse("schema", "a JSON schema");
    found.back().is_strict = named.flag("strict").value_or(false);
  } else if (type != "text") {
    format.refuse("type", R"("text", "json_object" or "json_schema")");
  }
}

void add_vllm_fields(const Fields& fields, const std::string& prefix, std::vector<Grammar>& found) {
  add_schema(fields, prefix + "json", found);
  if (fields.flag(prefix + "json_object").value_or(false)) found.push_back({.text = kAnyObject});
  if (const auto regex = fields.text(prefix + "regex")) found.push_back({Grammar::Kind::kRegex, *regex});
  if (const auto rules = fields.text(prefix + "grammar")) found.push_back({Grammar::Kind::kEbnf, *rules});
  const Json* choices = fields.find(prefix + "choice");
  if (choices == nullptr) return;
  if (!choices->is_array() || choices->empty()) fields.refuse(prefix + "choice", "a list of strings");
  std::string rule;
  for (const Json& choice : *choices) {
    if (!choice.is_string()) fields.refuse(prefix + "choice", "a list of strings");
    rule += (rule.empty() ? "root ::= " : " | ") + choice.dump();
  }
  found.push_back({Grammar::Kind::kEbnf, rule});
}

}  // namespace

std::optional<Grammar> read_grammar(const Fields& body) {
  std::vector<Grammar> found;
  if (const std::optional<Fields> format = body.object("response_format"))
    add_response_format(*format, found);
  if (const std::optional<Fields> outputs = body.object("structured_outputs")) {
    const std::size_t before = found.size();
    add_vllm_fields(*outputs, "", found);
    if (found.size() == before)
      body.refuse("structured_outputs", "an object with json, json_object, regex, choice or grammar");
  }
  add_vllm_fields(body, "guided_", found);
  add_schema(body, "json_schema", found);
  if (const std::string rules = body.text("grammar").value_or(""); !rules.empty())
    found.push_back({Grammar::Kind::kEbnf, rules});
  if (found.size() > 1) fail("the request has {} schemas or grammars; give one", found.size());
  return found.empty() ? std::nullopt : std::optional(found[0]);
}

}  // namespace forerun
