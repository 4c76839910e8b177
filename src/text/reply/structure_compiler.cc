#include "text/reply/structure_compiler.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/fail.h"
#include "io/fields.h"
#include "text/automaton/regex.h"
#include "text/json_schema/compiler.h"

namespace forerun {
namespace {

// Work is bounded in steps, not by a clock, so a schema that works once always does. A schema gets steps in
// proportion to its size, plus spare steps, since a short pattern can need many. Each tool that fails halves
// the spare steps, so a list of pathological tools costs little more than one.
constexpr std::int64_t kStepsPerSchemaByte = 200;
constexpr std::int64_t kMaxSpareSteps = 4 << 20;
constexpr std::int64_t kFewestSpareSteps = 64 << 10;
constexpr std::int64_t kStepsPerFormat = 32 << 20;

class StructureCompiler {
 public:
  using Expr = automaton::Expr;
  using Encoding = automaton::Alphabet::Encoding;

  StructureCompiler(automaton::Expressions& expressions, std::vector<std::string>& notices,
                    std::stop_token stop)
      : e_(expressions),
        utf8_(expressions, Encoding::kUtf8),
        json_(expressions, Encoding::kJsonString),
        notices_(notices),
        stop_(std::move(stop)) {}

  Expr compile(const ReplyStructure& structure) {
    const CallForm plain_json;
    for (const ReplyStructure::Schema& each : structure.schemas)
      schemas_.push_back(e_.rule(schema(each, each.tool ? structure.syntax->calls : plain_json)));
    e_.set_budget(kStepsPerFormat, stop_);
    try {
      return format(*structure.format);
    } catch (const Error& error) {
      fail("the grammar cannot be used: {}", error.what());
    }
  }

 private:
  Expr schema(const ReplyStructure::Schema& schema, const CallForm& form) {
    const std::string owner =
        schema.tool ? "the schema of the tool " + quote(*schema.tool) : "the answer's schema";
    using json_schema::Subject;
    const Subject subject = !schema.tool       ? Subject::kAnswer
                            : schema.is_strict ? Subject::kStrictArguments
                                               : Subject::kLooseArguments;
    json_schema::Gaps gaps;
    const auto values_of = [&](const Json& json) {
      e_.set_budget(spare_steps_ + kStepsPerSchemaByte * std::ssize(dump_json(json)), stop_);
      return json_schema::compile(json, form, subject, utf8_, json_, gaps);
    };
    Expr values = automaton::kNothing;
    try {
      values = values_of(*schema.json);
    } catch (const Error& error) {
      if (!schema.tool || schema.is_strict) fail("{} cannot be used: {}", owner, error.what());
      notices_.push_back(
          fmt::format("{} cannot be used, so its arguments are free: {}", owner, error.what()));
      spare_steps_ = std::max(spare_steps_ / 2, kFewestSpareSteps);
      return values_of(true);
    }
    if (gaps.empty()) return values;
    if (schema.is_strict)
      fail("a part of {} cannot be enforced: {}; remove it, or set strict to false", owner, *gaps.begin());
    notices_.push_back(fmt::format("a part of {} is not enforced: {:.400}", owner,
                                   fmt::format("{}", fmt::join(gaps, "; "))));
    return values;
  }

  Expr format(const Json& part) {
    const auto& type = part["type"].get_ref<const std::string&>();
    if (type == "const_string") return e_.literal(part["value"].get<std::string>());
    if (type == "regex") return regex(part["pattern"].get<std::string>());
    if (type == "optional") return e_.optional(format(part["content"]));
    if (type == "star") return e_.repeat(format(part["content"]));
    if (type == "except") return e_.except(format(part["content"]), format(part["forbidden"]));
    if (type == "schema") return schemas_[part["index"].get<std::size_t>()];
    if (type == "grammar") return automaton::kNothing;
    std::vector<Expr> members;
    if (type == "any_text") {
      for (const Json& mark : part["excludes"]) members.push_back(e_.literal(mark.get<std::string>()));
      return e_.complement(e_.containing(e_.any_of(members)));
    }
    for (const Json& element : part["elements"]) members.push_back(format(element));
    return type == "or" ? e_.any_of(members) : e_.sequence(members);
  }

  // Cached, because every tool's call repeats the same few regexes.
  Expr regex(const std::string& text) {
    const auto [known, is_new] = regexes_.try_emplace(text);
    if (is_new) known->second = compile_regex(text, utf8_);
    return known->second;
  }

  automaton::Expressions& e_;
  automaton::Alphabet utf8_;
  automaton::Alphabet json_;
  std::vector<std::string>& notices_;
  std::stop_token stop_;
  std::int64_t spare_steps_ = kMaxSpareSteps;
  std::vector<Expr> schemas_;
  std::map<std::string, Expr> regexes_;
};

}  // namespace

automaton::Expr compile_structure(const ReplyStructure& structure, automaton::Expressions& expressions,
                                  std::vector<std::string>& notices, const std::stop_token& stop) {
  return StructureCompiler(expressions, notices, stop).compile(structure);
}

}  // namespace forerun
