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
    const auto parser = parse_reply(*rules);
    ReplyParts joined;
    for (std::size_t at = 0, size = 0; at <= text.size(); at += size) {
      ReplyParts parts;
      size = next_size(at);
      parser->push(text.substr(at, size), parts);
      if (at + size > text.size()) parser->flush(parts);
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

TEST(Reply, GemmaThinksAndCalls) {
  const auto rules = rules_for(ToolForm::kGemma);
  EXPECT_EQ(parse(rules, "<|channel>thought\nhm <think>\n<channel|>Hi"), (Words{"r:hm <think>", "t:Hi"}));
  EXPECT_EQ(
      parse(rules, R"(So.<|tool_call>call:look{}<tool_call|><|tool_call>call:edit{code:<|"|> "é",}\<|)"
                   "\n"
                   R"(<|"|>,at:{x:[-1.5,true,None,<|"|><|"|>],<|"|>a:b<|"|>:{}}}<tool_call|>called)"),
      (Words{"t:So.", "c:look", "a:{}", "c:edit",
             R"(a:{"code": " \"é\",}\\<|\n", "at": {"x": [-1.5, true, null, ""], "a:b": {}}})", "t:called"}));
}

TEST(Reply, AMalformedGemmaCallLosesNothing) {
  const auto rules = rules_for(ToolForm::kGemma);
  EXPECT_EQ(parse(rules, R"(<|tool_call>call:edit{ "id" : "a,}", 7: 12:30 , tags:[x<tool_call|>Done)"),
            (Words{"c:edit", R"(a:{"id": "a,}", "7": "12:30", "tags": ["x"]})", "t:Done"}));
  EXPECT_EQ(parse(rules, "<|tool_call>call:edit{line:12"), (Words{"c:edit", R"(a:{"line": 12)"}));
  EXPECT_EQ(parse(rules, R"(<|tool_call>call:edit{id:<|"|>a <)"), (Words{"c:edit", R"(a:{"id": "a <)"}));
  for (const std::string text : {"<|tool_call>call:me maybe", "<|tool_call>call:{}", "<|tool_call>call:lo",
                                 "<|channel>other<channel|>", "call:look{}"})
    EXPECT_EQ(parse(rules, text), (Words{"t:" + text}));
}

const std::string kNext = "<|end|><|start|>assistant";

TEST(Reply, HarmonyChannels) {
  const auto rules = rules_for(ToolForm::kHarmony);
  const std::string analysis = "<|channel|>analysis<|message|>";
  EXPECT_EQ(parse(rules, analysis + "a <|b <" + kNext + analysis + "c" + kNext +
                             "<|channel|>commentary<|message|>Well." + kNext +
                             "<|channel|>final <|constrain|>json<|message|> é\n<|return|>"),
            (Words{"r:a <|b <\nc", "t:Well.\n é\n"}));
  EXPECT_EQ(parse(rules, analysis + "cut" + kNext + "<|channel|>comment"), (Words{"r:cut"}));
  EXPECT_EQ(parse(rules, analysis + "no end<|channel|>final<|message|>Hi"), (Words{"r:no end", "t:Hi"}));
  EXPECT_EQ(
      parse(rules_for(ToolForm::kHarmony, Thinking::kIsOpen), "hm" + kNext + "<|channel|>final<|message|>Hi"),
      (Words{"r:hm", "t:Hi"}));
  EXPECT_EQ(parse(rules_for(ToolForm::kHarmony, Thinking::kNever), " final<|end|>"), (Words{"t: final"}));
}

TEST(Reply, HarmonyCalls) {
  const auto rules = rules_for(ToolForm::kHarmony);
  const std::string arguments = R"({"code": "}<|end|>\"", "at": {}})";
  for (std::string text :
       {"<|channel|>commentary to=functions.edit", " to=functions.edit<|channel|>commentary json",
        "<|channel|>commentary to=functions.edit <|constrain|>json",
        "<|channel|>analysis to=functions.edit<|constrain|>json"}) {
    text.append("<|message|>").append(arguments);
    EXPECT_EQ(parse(rules, text), (Words{"c:edit", "a:" + arguments}));
    EXPECT_EQ(parse(rules, text + "<|call|><|start|>assistant to=functions.look<|message|> {} Done"),
              (Words{"c:edit", "a:" + arguments, "c:look", "a:{}", "t: Done"}));
  }
  EXPECT_EQ(parse(rules, " to=functions.look<|message|>{\"a\": 1" + kNext + "<|channel|>final<|message|>Hi"),
            (Words{"c:look", "a:{\"a\": 1", "t:Hi"}));
}

TEST(Reply, MalformedHarmonyLosesNothing) {
  const auto rules = rules_for(ToolForm::kHarmony);
  for (const std::string text :
       {"No header <|en", "to", " today", "<|channel|>final Hi there", "<|channel|>news<|message|>Hi",
        " to=functions.look<|channel|>commentary<|message|> Oslo", " to=functions.look<|message|>",
        "<|channel|>commentary to=browser.open<|message|>{}"})
    EXPECT_EQ(parse(rules, text), (Words{"t:" + text}));
  EXPECT_EQ(parse(rules, "<|channel|>final<|message|>a<|end|>b"), (Words{"t:a<|end|>b"}));
  const std::string call = "<|channel|>commentary to=functions.look<|message|>{}";
  EXPECT_EQ(
      parse(std::make_shared<const ReplyRules>(ReplyRules{Thinking::kMayOpen, ToolForm::kHarmony}), call),
      (Words{"t:" + call}));

  const std::string endless = "<|channel|>" + std::string(600, 'x');
  ReplyParts parts;
  parse_reply(*rules)->push(endless, parts);
  EXPECT_EQ(parts, (ReplyParts{{ReplyPart::Kind::kContent, endless}}));
}

}  // namespace
}  // namespace forerun
