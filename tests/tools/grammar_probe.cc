// Compiles a request's grammar for a made-up vocabulary, and reports which texts it allows. It also
// samples random answers under the grammar, and checks that each mask agrees with accept(). Given a `reply`,
// it only parses that. Each line of JSON on stdin gets one on stdout.
#include <iostream>
#include <nlohmann/json.hpp>
#include <random>

#include "base/fail.h"
#include "text/derive/derive_syntax.h"
#include "text/grammar.h"
#include "text/reply/parser.h"
#include "text/reply/structure.h"

namespace forerun {
namespace {

constexpr Token kEnd = 256;
constexpr Token kLastCloser = 264;
constexpr int kMaxSampleTokens = 400;

// All single bytes, the end token, closing delimiters, and tokens that are hard cases for a grammar.
std::vector<std::string> vocabulary() {
  std::vector<std::string> tokens(kEnd + 1);
  for (int byte = 0; byte < kEnd; ++byte) tokens[byte] = {static_cast<char>(byte)};
  tokens.insert(tokens.end(),
                {"\"", "}", "]", ",", "\n</parameter>", "</parameter>", "<|\"|>", "</function>"});
  tokens.insert(tokens.end(),
                {"a",           "b",           "ab",          " ab",   "abcdefg", " abcdefghijklmnopqr",
                 "a b",         "é",           "😀",          "é\xc3", "\\n",     "\\u00",
                 "\\ud83d",     "\n",          " ",           "0",     "1",       "5",
                 "12",          ".",           "-",           "e-",    "\":",     "\",\"",
                 "true",        "None",        "null",        "{",     "[",       "[]",
                 "<parameter=", "<tool_call>", "</tool_call>"});
  tokens.insert(tokens.end(), {std::string(32, 'a'), std::string(40, 'a'), std::string(33, ' ')});
  return tokens;
}

bool allows(Constraint& constraint, const std::string& text) {
  for (const char byte : text) {
    if (!constraint.accept(static_cast<unsigned char>(byte))) return false;
  }
  return constraint.accept(kEnd);
}

std::vector<Token> allowed_tokens(Constraint& constraint, int size, bool checks) {
  std::vector<std::uint32_t> mask((size + 31) / 32);
  constraint.fill_mask(mask);
  std::vector<Token> allowed;
  for (Token token = 0; token < size; ++token) {
    const bool is_allowed = (mask[token / 32] >> token % 32 & 1) != 0;
    if (is_allowed) allowed.push_back(token);
    if (!checks) continue;
    if (constraint.accept(token) != is_allowed) throw std::logic_error("a mask is wrong");
    if (is_allowed) constraint.rollback();
  }
  if (allowed.empty()) throw std::logic_error("an answer cannot go on");
  return allowed;
}

std::optional<std::string> sample(Constraint& constraint, const std::vector<std::string>& tokens,
                                  std::mt19937& random) {
  std::string text;
  for (int i = 0; i < kMaxSampleTokens; ++i) {
    const std::vector<Token> all =
        allowed_tokens(constraint, static_cast<int>(tokens.size()), random() % 16 == 0);
    const auto group = random() % 4;
    std::vector<Token> liked;
    for (const Token token : all) {
      if (group == 0 ? token >= kEnd && token <= kLastCloser : group == 1 ? token > ' ' : token >= kEnd)
        liked.push_back(token);
    }
    const Token token = liked.empty() ? all[random() % all.size()] : liked[random() % liked.size()];
    if (token == kEnd) return text;
    constraint.accept(token);
    text += tokens[token];
  }
  return std::nullopt;
}

Json parts_of(const std::string& text, const ReplyRules& rules, bool is_whole = false) {
  ReplyParts parts;
  const std::unique_ptr<ReplyParser> parser = parse_reply(rules);
  parser->push(text, parts);
  if (is_whole) parser->flush(Ending::kByModel, parts);
  Json read{{"text", text},
            {"reasoning", ""},
            {"content", ""},
            {"names", Json::array()},
            {"arguments", Json::array()}};
  for (const ReplyPart& part : parts) {
    if (part.kind == ReplyPart::Kind::kReasoning) read["reasoning"] = part.text;
    if (part.kind == ReplyPart::Kind::kContent) read["content"].get_ref<std::string&>() += part.text;
    if (part.kind == ReplyPart::Kind::kCall) read["names"].push_back(part.text);
    if (part.kind == ReplyPart::Kind::kArguments) read["arguments"].push_back(part.text);
  }
  return read;
}

// The syntax of a request's `template` or model `folder`, whose EOS token is `end`, or else of its `form`.
std::shared_ptr<const Syntax> syntax_in(const Json& request) {
  if (request.contains("end")) {
    const ModelFiles files(request.value("folder", std::filesystem::path(__FILE__).parent_path().string()));
    const auto given = request.contains("template")
                           ? std::optional<std::string>(request["template"].get<std::string>())
                           : std::nullopt;
    if (const auto chat_template = ChatTemplate::load(files, given))
      return derive_syntax(*chat_template, {request["end"]});
  }
  const std::map<std::string, ToolForm> forms{
      {"hermes", ToolForm::kHermes}, {"llama", ToolForm::kLlama}, {"granite", ToolForm::kGranite},
      {"xml", ToolForm::kQwenXml},   {"gemma", ToolForm::kGemma}, {"harmony", ToolForm::kHarmony}};
  return syntax_of(forms.at(request.value("form", "hermes")));
}

Json answer(const Json& request, const GrammarCompiler& compiler, const std::vector<std::string>& tokens) {
  ReplyRules rules{.thinking = request.value("thinks", false) ? Thinking::kMayOpen : Thinking::kNever,
                   .syntax = syntax_in(request),
                   .tools = read_tools(request.value("tools", Json()))};
  if (request.contains("prompt"))
    rules.thinking = thinking_after(request["prompt"].get<std::string>(), "", *rules.syntax);
  if (request.contains("reply")) {
    Json read = parts_of(request["reply"], rules, true);
    read["notes"] = rules.syntax->calls_note + rules.syntax->reasoning_note;
    return read;
  }
  const Chat chat{.requires_tool_call = request.value("required", false),
                  .parallel_tool_calls = request.value("parallel", false)};
  std::optional<Grammar> grammar;
  if (request.contains("schema"))
    grammar = {.text = request["schema"].dump(), .is_strict = request.value("strict", true)};
  if (request.contains("regex")) grammar = {Grammar::Kind::kRegex, request["regex"].get<std::string>()};
  if (request.contains("gbnf")) grammar = {Grammar::Kind::kEbnf, request["gbnf"].get<std::string>()};
  std::stop_source stop;
  if (request.value("stopped", false)) stop.request_stop();

  const std::optional<ReplyStructure> structure = structure_of(rules, &chat, grammar);
  if (!structure) fail("the answer is free");
  rules.answer_opener = structure->answer_opener;
  std::vector<std::string> notices;
  const ConstraintMaker make = compiler.compile(*structure, notices, stop.get_token());
  Json reply{{"notices", notices}, {"allowed", Json::array()}, {"samples", Json::array()}};
  for (const Json& text : request.value("texts", Json())) {
    const auto& own = text.get_ref<const std::string&>();
    reply["allowed"].push_back(allows(*make(), own) ? parts_of(own, rules) : Json());
  }
  std::mt19937 random(1);
  for (int i = 0; i < request.value("samples", 0); ++i) {
    if (const auto text = sample(*make(), tokens, random))
      reply["samples"].push_back(parts_of(*text, rules, request.contains("template")));
  }
  return reply;
}

}  // namespace
}  // namespace forerun

int main() {  // NOLINT(bugprone-exception-escape)
  using namespace forerun;
  const std::vector<std::string> tokens = vocabulary();
  const GrammarCompiler compiler(tokens, {kEnd});
  for (std::string line; std::getline(std::cin, line);) {
    Json reply;
    try {
      reply = answer(parse_json(line, "the request"), compiler, tokens);
    } catch (const Error& error) {
      reply = {{"error", error.what()}};
    } catch (const std::logic_error& error) {
      reply = {{"fault", error.what()}};
    }
    std::cout << dump_json(reply) << '\n' << std::flush;
  }
}
