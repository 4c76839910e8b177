#include <gtest/gtest.h>

#include <nlohmann/json.hpp>
#include <random>

#include "text/reply/parser.h"

namespace forerun {
namespace {

std::shared_ptr<const ReplyRules> rules_for(ToolForm form, Thinking thinking = Thinking::kMayOpen) {
  const Json tools =
      Json::parse(R"([{"function": {"name": "look"}}, {"function": {"name": "edit", "parameters":
      {"properties": {"code": {"type": "string"}, "line": {"type": "integer"}, "id": {"type": "string"},
                      "dry": {"type": "boolean"}, "tags": {"anyOf": [{"type": "array"}, {"type": "null"}]},
                      "size": {"$ref": "#/$defs/Size"}}, "$defs": {"Size": {"enum": ["12", "XL"]}}}}}])");
  return std::make_shared<const ReplyRules>(ReplyRules{thinking, form, read_tools(tools)});
}

// Each part after the first letter of its kind: (t)ext, (r)easoning, (c)all or (a)rguments.
using Words = std::vector<std::string>;

// Checks that every way of cutting the text in two, and many of cutting it further, give the same.
Words parse(const std::shared_ptr<const ReplyRules>& rules, std::string_view text) {
  const auto in_pieces = [&](const auto& next_size) {
    ReplyParser parser(rules);
    ReplyParts joined;
    for (std::size_t at = 0, size = 0; at <= text.size(); at += size) {
      ReplyParts parts;
      size = next_size(at);
      parser.push(text.substr(at, size), parts);
      if (at + size > text.size()) parser.flush(parts);
      for (const ReplyPart& part : parts) add_part(joined, part.kind, part.text);
    }
    Words words;
    for (const ReplyPart& part : joined)
      words.push_back("trca"[static_cast<int>(part.kind)] + (':' + part.text));
    return words;
  };
  Words whole = in_pieces([&](std::size_t) { return text.size() + 1; });
  std::mt19937 random(1);
  for (std::size_t cut = 1; cut < text.size(); ++cut) {
    EXPECT_EQ(in_pieces([&](std::size_t at) { return at == 0 ? cut : text.size(); }), whole);
    EXPECT_EQ(in_pieces([&](std::size_t) { return 1 + random() % 5; }), whole);
  }
  return whole;
}

TEST(Reply, ReasoningStandsOnlyAtTheStart) {
  const auto rules = rules_for(ToolForm::kHermes);
  EXPECT_EQ(parse(rules, "\n<think>\na </b\n</think>\n\nso <think>"), (Words{"r:a </b", "t:so <think>"}));
  EXPECT_EQ(parse(rules, " <thin air"), (Words{"t: <thin air"}));
  EXPECT_EQ(parse(rules, "<think>cut </thi"), (Words{"r:cut </thi"}));
  EXPECT_EQ(parse(rules, "<think>\n\n</think>\n\nHi\n"), (Words{"t:Hi\n"}));
  EXPECT_EQ(parse(rules_for(ToolForm::kHermes, Thinking::kIsOpen), "hm<tool_call></think>Hi"),
            (Words{"r:hm<tool_call>", "t:Hi"}));
  EXPECT_EQ(parse(rules_for(ToolForm::kHermes, Thinking::kNever), "<think>a</think>"),
            (Words{"t:<think>a</think>"}));
}

TEST(Reply, HermesCalls) {
  const auto rules = rules_for(ToolForm::kHermes);
  EXPECT_EQ(
      parse(rules,
            "<think>go</think>Sure.\n<tool_call>\n{\"name\": \"edit\", \"arguments\": {\"code\": \"  "
            "}</tool_call>\\n\"}}\n"
            "</tool_call>\n<tool_call>{\"arguments\": {\"a\": 1}, \"name\": \"look\"}</tool_call>"),
      (Words{"r:go", "t:Sure.", "c:edit", R"(a:{"code": "  }</tool_call>\n"})", "c:look", R"(a:{"a":1})"}));
  EXPECT_EQ(parse(rules, R"(<tool_call>{"name": "look"}</tool_call> Done)"),
            (Words{"c:look", "a:{}", "t:Done"}));
  EXPECT_EQ(parse(rules, R"(<tool_call>{"name": "edit", "arguments": {"co)"), (Words{"c:edit", R"(a:{"co)"}));
}

TEST(Reply, WhatOnlyLooksLikeACallLosesNoByte) {
  for (const std::string text : {"a <tool_call> is a tag", "x\n<tool_call>{oops}</tool_call>", "<tool_c",
                                 R"(<tool_call>{"nam)", "a < b  "})
    EXPECT_EQ(parse(rules_for(ToolForm::kHermes), text), (Words{"t:" + text}));
  for (const std::string text : {R"({"name": "Ada", "parameters": {}})", R"( {"age": 3})",
                                 R"(Try {"name": "look", "parameters": {}})"})
    EXPECT_EQ(parse(rules_for(ToolForm::kLlama), text), (Words{"t:" + text}));
}

TEST(Reply, LlamaAndGraniteCalls) {
  const Words two{"c:look", "a:{}", "c:edit", R"(a:{"line": 3})"};
  EXPECT_EQ(
      parse(
          rules_for(ToolForm::kLlama),
          R"({"name": "look", "parameters": {}}; {"type": "function", "name": "edit", "parameters": {"line": 3}})"),
      two);
  EXPECT_EQ(
      parse(
          rules_for(ToolForm::kGranite),
          R"(<|tool_call|>[{"name": "look", "arguments": {}}, {"name": "edit", "arguments": {"line": 3}}])"),
      two);
}

TEST(Reply, GraniteMayStartWithTheOtherMark) {
  const auto rules = rules_for(ToolForm::kGranite);
  EXPECT_EQ(parse(rules, R"(<tool_call>[{"arguments": {}, "name": "look"}])"), (Words{"c:look", "a:{}"}));
  EXPECT_EQ(parse(rules, " <b>Hi"), (Words{"t: <b>Hi"}));
}

TEST(Reply, QwenXmlValuesKeepTheirBlanksAndTakeTheSchemasTypes) {
  const Words words =
      parse(rules_for(ToolForm::kQwenXml),
            "<tool_call>\n<function=edit>\n<parameter=code>\n    if a < \"é\":\n\t\\\n\n</parameter>\n"
            "<parameter=line>\n12\n</parameter>\n<parameter=id>\n007\n</parameter>\n<parameter=dry>\nTrue\n</"
            "parameter>\n"
            "<parameter=tags>\n[\"x\"]\n</parameter>\n</function>\n</"
            "tool_call>\n<tool_call>\n<function=look>\n</function>\n</tool_call>");
  ASSERT_EQ(words.size(), 4);
  EXPECT_EQ(Json::parse(words[1].substr(2)), (Json{{"code", "    if a < \"é\":\n\t\\\n"},
                                                   {"line", 12},
                                                   {"id", "007"},
                                                   {"dry", true},
                                                   {"tags", {"x"}}}));
  EXPECT_EQ((Words{words[0], words[2], words[3]}), (Words{"c:edit", "c:look", "a:{}"}));
}

TEST(Reply, AQwenXmlValueOfAnEnumIsFoundThroughItsReferenceAndTrimmed) {
  EXPECT_EQ(parse(rules_for(ToolForm::kQwenXml),
                  "<tool_call><function=edit><parameter=size>  \n12\n\t</parameter></function>"),
            (Words{"c:edit", R"(a:{"size": "12"})"}));
}

}  // namespace
}  // namespace forerun
