#include <gtest/gtest.h>

#include <nlohmann/json.hpp>
#include <random>

#include "text/reply/answer_stops.h"
#include "text/reply/json_repair.h"
#include "text/reply/parser.h"

namespace forerun {
namespace {

std::shared_ptr<const ReplyRules> rules_for(ToolForm form, Thinking thinking = Thinking::kMayOpen) {
  const Json tools =
      Json::parse(R"([{"function": {"name": "look"}}, {"function": {"name": "edit", "parameters":
      {"properties": {"code": {"type": "string"}, "line": {"type": "integer"}, "id": {"type": "string"},
                      "dry": {"type": "boolean"}, "tags": {"anyOf": [{"type": "array"}, {"type": "null"}]},
                      "size": {"$ref": "#/$defs/Size"}}, "$defs": {"Size": {"enum": ["12", "XL"]}}}}}])");
  return std::make_shared<const ReplyRules>(ReplyRules{thinking, syntax_of(form), read_tools(tools)});
}

// A parsed reply. Each part is prefixed by its kind: (t)ext, (r)easoning, (c)all or (a)rguments.
using Words = std::vector<std::string>;

// Parses the text, and checks that every split in two, and some random chunkings, give the same parts.
Words parse(const std::shared_ptr<const ReplyRules>& rules, std::string_view text,
            Ending ending = Ending::kByModel) {
  const auto in_pieces = [&](const auto& next_size) {
    const auto parser = parse_reply(*rules);
    ReplyParts joined;
    for (std::size_t at = 0, size = 0; at <= text.size(); at += size) {
      ReplyParts parts;
      size = next_size(at);
      parser->push(text.substr(at, size), parts);
      if (at + size > text.size()) parser->flush(ending, parts);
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
  }
  for (int trial = 0; trial < 10; ++trial)
    EXPECT_EQ(in_pieces([&](std::size_t) { return 1 + random() % 5; }), whole);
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
  EXPECT_EQ(parse(rules, R"(So.<|tool_call>call:look{}<tool_call|><|tool_call>call:edit{code:<|"|> "é",}\<|)"
                         "\n"
                         R"(<|"|>,at:{x:[-1.5,true,None,<|"|><|"|>],<|"|>a:b<|"|>:{}}}<tool_call|>called)"),
            (Words{"t:So.", "c:look", "a:{}", "c:edit",
                   R"(a:{"code": " \"é\",}\\<|\n", "at": {"x": [-1.5, true, null, ""], "a:b": {}}})",
                   "t:\ncalled"}));
}

TEST(Reply, AMalformedGemmaCallLosesNothing) {
  const auto rules = rules_for(ToolForm::kGemma);
  EXPECT_EQ(parse(rules, R"(<|tool_call>call:edit{ "id" : "a,}", 7: 12:30 , tags:[x<tool_call|>Done)"),
            (Words{"c:edit", R"(a:{"id": "a,}", "7": "12:30", "tags": ["x"]})", "t:Done"}));
  EXPECT_EQ(parse(rules, "<|tool_call>call:edit{line:12"), (Words{"c:edit", R"(a:{"line": 12)"}));
  EXPECT_EQ(parse(rules, R"(<|tool_call>call:edit{id:<|"|>a <)"), (Words{"c:edit", R"(a:{"id": "a <)"}));
  for (const std::string text : {"<|tool_call>call:me maybe", "<|tool_call>call:{}", "<|tool_call>call:lo",
                                 "<|channel>other<channel|>", "call:other{}"})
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
            (Words{"c:look", "a:{\"a\": 1}", "t:Hi"}));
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
      parse(std::make_shared<const ReplyRules>(ReplyRules{Thinking::kMayOpen, syntax_of(ToolForm::kHarmony)}),
            call),
      (Words{"t:" + call}));

  const std::string endless = "<|channel|>" + std::string(600, 'x');
  ReplyParts parts;
  parse_reply(*rules)->push(endless, parts);
  EXPECT_EQ(parts, (ReplyParts{{ReplyPart::Kind::kContent, endless}}));
}

TEST(Reply, HarmonyCallsAsTheyAreReallyWritten) {
  const auto rules = rules_for(ToolForm::kHarmony);
  for (const std::string header : {"<|channel|>commentary to=edit<|message|>", " to=functions.edit json "})
    EXPECT_EQ(parse(rules, header + "{\"code\": \"a\nb\"}"), (Words{"c:edit", R"(a:{"code": "a\nb"})"}));
  const std::string talk = "So:\n```\n<|channel|>commentary to=functions.look<|message|>{}\n```";
  EXPECT_EQ(parse(rules, "<|channel|>final<|message|>" + talk), (Words{"t:" + talk}));
}

// One call, in each tagged form.
const std::pair<ToolForm, std::string> kEdits[] = {
    {ToolForm::kHermes, "<tool_call>\n{\"name\": \"edit\", \"arguments\": {\"line\": 3}}\n</tool_call>"},
    {ToolForm::kQwenXml,
     "<tool_call>\n<function=edit>\n<parameter=line>\n3\n</parameter>\n</function>\n</tool_call>"},
    {ToolForm::kGranite, R"(<|tool_call|>[{"name": "edit", "arguments": {"line": 3}}])"},
    {ToolForm::kGemma, "<|tool_call>call:edit{line:3}<tool_call|>"},
    {ToolForm::kLlama, R"({"name": "edit", "parameters": {"line": 3}})"}};
const std::string kLine = R"(a:{"line": 3})";

template <class... Pieces>
std::string join(const Pieces&... pieces) {
  return (std::string() + ... + pieces);
}

TEST(Reply, ACallInOpenReasoningCountsOnlyIfTheModelEndsWithIt) {
  for (const auto& [form, call] : kEdits) {
    SCOPED_TRACE(call);
    const auto rules = rules_for(form, Thinking::kIsOpen);
    const std::string thought = "Edit.\n\n" + call;
    EXPECT_EQ(parse(rules, thought + "\n"), (Words{"r:Edit.", "c:edit", kLine}));
    EXPECT_EQ(parse(rules, join(thought, "\n", call)), (Words{"r:Edit.", "c:edit", kLine, "c:edit", kLine}));
    EXPECT_EQ(parse(rules, join(thought, "\nNo, ¡so!\n", call)),
              (Words{"r:" + thought + "\nNo, ¡so!", "c:edit", kLine}));
    EXPECT_EQ(parse(rules, thought, Ending::kCut), (Words{"r:" + thought}));
    EXPECT_EQ(parse(rules, thought + "\nOr not."), (Words{"r:" + thought + "\nOr not."}));
    EXPECT_EQ(parse(rules, thought + (form == ToolForm::kGemma ? "<channel|>" : "</think>")),
              (Words{"r:" + thought}));
    const std::string half = thought.substr(0, thought.find('3') + 1);
    EXPECT_EQ(parse(rules, half), (Words{"r:" + half}));
    if (form != ToolForm::kLlama) {
      EXPECT_EQ(parse(rules, join(half, " or so\n", call)), (Words{"r:" + half + " or so", "c:edit", kLine}));
    }
  }
}

TEST(Reply, TalkAboutCallsStaysText) {
  for (const auto& [form, call] : kEdits) {
    const auto rules = rules_for(form);
    for (const std::string& talk :
         {join("Write `", call, "`"), join("``", call, "`` it is."), join("So:\n```xml\n", call, "\n```"),
          join("~~~\n```\n", call, "\n```\n~~~\n"), join("You write ", call, " to edit."),
          join("```\n", call.substr(0, call.find('3')), "\n```")}) {
      EXPECT_EQ(parse(rules, talk), (Words{"t:" + talk}));
      if (form == ToolForm::kLlama || talk.ends_with('\n')) continue;
      EXPECT_EQ(parse(rules, join(talk, "\n", call), Ending::kCut), (Words{"t:" + talk, "c:edit", kLine}));
    }
    if (form == ToolForm::kLlama) continue;
    for (const std::string before : {"Press ` now.", "```\nno end", "Like so:", "a <"})
      EXPECT_EQ(parse(rules, join(before, " ", call)), (Words{"t:" + before, "c:edit", kLine}));
  }
  for (const std::string talk : {"<function=edit> opens it", "<tool_call><function=edit> opens it",
                                 "<function=other>\n</function>", "Use <function=look></function> here",
                                 "It is <function=look>", "Send:\n{\"name\": \"look\", \"arguments\": {}}",
                                 R"(<tool_call>{"name": <name>, "arguments": {}}</tool_call>)"})
    EXPECT_EQ(parse(rules_for(ToolForm::kQwenXml), talk), (Words{"t:" + talk}));
}

TEST(Reply, CallsWithoutTheirWrapper) {
  const std::string json = R"({"name": "edit", "arguments": {"line": 3}})";
  const std::string xml = "<function=edit>\n<parameter=line>\n3\n</parameter>\n</function>";
  EXPECT_EQ(parse(rules_for(ToolForm::kHermes), json), (Words{"c:edit", kLine}));
  EXPECT_EQ(parse(rules_for(ToolForm::kGranite), "[" + json + "]"), (Words{"c:edit", kLine}));
  const Words expected{"t:Now.", "c:edit", kLine};
  EXPECT_EQ(parse(rules_for(ToolForm::kHermes), "Now.\n" + json + "\n</tool_call>"), expected);
  EXPECT_EQ(parse(rules_for(ToolForm::kQwenXml), "Now.\n" + xml, Ending::kCut), expected);
  EXPECT_EQ(parse(rules_for(ToolForm::kQwenXml), "Now. " + xml + "\n</tool_call>"), expected);
  EXPECT_EQ(parse(rules_for(ToolForm::kGemma), "Now.\ncall:edit{line:3}<tool_call|>"), expected);

  ReplyRules strict = *rules_for(ToolForm::kQwenXml);
  strict.tools[1].is_strict = true;
  EXPECT_EQ(parse(std::make_shared<const ReplyRules>(strict), xml), (Words{"c:edit", kLine}));
  EXPECT_EQ(parse(std::make_shared<const ReplyRules>(strict), json), (Words{"t:" + json}));
}

TEST(Reply, ACallThatIsCutInStrayTextIsTheLastPart) {
  const std::string text = "<tool_call>\n<function=edit>\n<parameter=line>\n3\n</parameter> oops";
  EXPECT_EQ(parse(rules_for(ToolForm::kQwenXml), text, Ending::kCut), (Words{"c:edit", R"(a:{"line": 3)"}));
}

TEST(Reply, JsonCallsInTheShapesThatModelsWrite) {
  const std::string json = R"({"name": "edit", "arguments": {"line": 3}})";
  const auto wrapped = [](const std::string& text) { return "<tool_call>\n" + text + "\n</tool_call>"; };
  for (const std::string& text :
       {wrapped(R"({"name": "edit", "line": 3})"), wrapped(R"({"name": "edit", "args": {"line": 3}})"),
        wrapped(R"({"type": "function", "function": )" + json + "}"), wrapped("{" + json + "}"),
        wrapped(R"({name: "edit", arguments: {line: 3}})"), wrapped("```json\n" + json + "\n```"),
        wrapped(R"({{"name": "edit", "arguments": {{"line": 3}}}})"),
        wrapped(R"({"type": "tool_use", "id": "a", "name": "edit", "input": {"line": 3}})"),
        wrapped(R"({"name": "edit", "args": "{\"line\": 3}"})"), "```json\n" + json + "\n```"}) {
    const Words words = parse(rules_for(ToolForm::kHermes), text);
    ASSERT_EQ(words.size(), 2) << text;
    EXPECT_EQ(words[0], "c:edit");
    EXPECT_EQ(Json::parse(words[1].substr(2)), (Json{{"line", 3}}));
  }
  const std::string fenced = "```json\n" + json + "\n```";
  for (const std::string& two : {join(wrapped(fenced), "\n", wrapped(fenced)),
                                 join(wrapped(json), wrapped(fenced)), join(fenced, "\n\n", fenced)})
    EXPECT_EQ(parse(rules_for(ToolForm::kHermes), two), (Words{"c:edit", kLine, "c:edit", kLine})) << two;
  EXPECT_EQ(parse(rules_for(ToolForm::kHermes), join("So.\n", wrapped(json), "\n```py\nx\n```")),
            (Words{"t:So.", "c:edit", kLine, "t:\n```py\nx\n```"}));
  EXPECT_EQ(parse(rules_for(ToolForm::kHermes), "Now.\n\n" + json), (Words{"t:Now.", "c:edit", kLine}));
  for (const std::string& talk :
       {"`" + json + "`", "```json\n" + json + "\n```\nSo it goes.", join("```python\nx = {}\n```"),
        "```\n" + wrapped(json) + "\n```", "Write `<tool_call>" + json, "**Example:**\n" + json,
        "So.\n\n    <tool_call>" + json + "</tool_call>\n\nSee?"})
    EXPECT_EQ(parse(rules_for(ToolForm::kHermes), talk), (Words{"t:" + talk}));
}

TEST(Reply, QwenXmlCallsInTheShapesThatModelsWrite) {
  const auto rules = rules_for(ToolForm::kQwenXml);
  EXPECT_EQ(
      parse(rules, "<function=\"edit\">\r\n<parameter=\"code\">\r\na\r\nb\r\n</parameter>\r\n</function>"),
      (Words{"c:edit", R"(a:{"code": "a\r\nb"})"}));
  EXPECT_EQ(parse(rules, "<function=edit>\n<parameter=line>\n3\n</parameter>\nI did it."),
            (Words{"c:edit", kLine, "t:I did it."}));
  for (const char* slip : {",", "\nand"})
    EXPECT_EQ(parse(rules, join("<function=edit>\n<parameter=line>\n3\n</parameter>", slip,
                                "\n<parameter=id>\na\n</parameter>\n</function>")),
              (Words{"c:edit", R"(a:{"line": 3, "id": "a"})"}));
}

TEST(Reply, AnyQwenXmlEndTagsMayBeDropped) {
  const Words once{"c:edit", R"(a:{"code": "a b", "line": 3})"};
  const Words twice{once[0], once[1], once[0], once[1]};
  for (const std::string newline : {"\n", ""}) {
    for (int kept = 0; kept < 16; ++kept) {
      const auto tag = [&](int bit, const char* text) {
        return (kept >> bit & 1) != 0 ? newline + text : "";
      };
      const std::string call =
          join("<tool_call>", newline, "<function=edit>", newline, "<parameter=code>", newline, "a b",
               tag(0, "</parameter>"), newline, "<parameter=line>", newline, "3", tag(1, "</parameter>"),
               tag(2, "</function>"), tag(3, "</tool_call>"));
      EXPECT_EQ(parse(rules_for(ToolForm::kQwenXml), call), once) << call;
      if (kept < 2) continue;  // the second call then reads as an example in the value
      EXPECT_EQ(parse(rules_for(ToolForm::kQwenXml), join(call, newline, call)), twice) << call;
    }
  }
}

TEST(Reply, ARepeatedEndTagIsNoPartOfANumber) {
  EXPECT_EQ(parse(rules_for(ToolForm::kQwenXml),
                  "<function=edit><parameter=line>3</parameter></parameter></function>"),
            (Words{"c:edit", kLine}));
}

TEST(Reply, TagsInsideValues) {
  for (const std::string& code : std::vector<std::string>{
           "End with </parameter> and go on", "a</parameter>", "a\n</parameter>\nb", "a\n</parameter>", "a <",
           "Use <parameter=line> there", "a\n<parameter=other>\nb", "a\n</function>\nb", "a\n</tool_call>\nb",
           "So: </parameter></function></tool_call> ends it", "</think>", "a <|\"|> b <tool_call|>",
           join("As in:\n", kEdits[1].second, "\n", kEdits[1].second)}) {
    const Words expected{"c:edit", join(R"(a:{"code": )", dump_json(code), R"(, "line": 3})")};
    EXPECT_EQ(parse(rules_for(ToolForm::kQwenXml),
                    "<tool_call>\n<function=edit>\n<parameter=code>\n" + code +
                        "\n</parameter>\n<parameter=line>\n3\n</parameter>\n</function>\n</tool_call>"),
              expected);
    EXPECT_EQ(parse(rules_for(ToolForm::kHermes), R"(<tool_call>{"name": "edit", "arguments": {"code": ")" +
                                                      code + R"(", "line": 3}}</tool_call>)"),
              expected);
    EXPECT_EQ(
        parse(rules_for(ToolForm::kGemma), R"(<|tool_call>call:edit{code:<|"|>)" + code + R"(<|"|>,line:3})"),
        expected);
  }
}

TEST(Reply, JsonIsRepaired) {
  for (const auto& [written, meant] : std::vector<std::pair<std::string, std::string>>{
           {"{\"a\": \"\t\x01\"}}", R"({"a": "\t\u0001"})"},
           {R"({"a": "\d\users \ud83d\ude00 \ud83d!"}})", R"({"a": "\\d\\users \ud83d\ude00 \ufffd!"})"},
           {R"({"a": "say "hi" to d["k"]"}})", R"({"a": "say \"hi\" to d[\"k\"]"})"},
           {R"x({"a": "f("b", {"c": "d"})", "e": "5" disk"}})x",
            R"x({"a": "f(\"b\", {\"c\": \"d\"})", "e": "5\" disk"})x"},
           {R"({'a': 'it\'s "x"', b: [True, None,], }})", R"({"a": "it's \"x\"", "b": [true, null]})"},
           {R"({"a": "He said "hi", "b": "echo "-n"}})", R"({"a": "He said \"hi", "b": "echo \"-n"})"},
           {R"x({"a": "s.split(",")", "b": "print(f"a", b)", "c(": "(", "d": 1}})x",
            R"x({"a": "s.split(\",\")", "b": "print(f\"a\", b)", "c(": "(", "d": 1})x"},
           {R"({{"a": {{"b": 1}}, "c": 2}}})", R"({"a": {"b": 1}, "c": 2})"},
           {R"({"a": "x" "b": [1}}})", R"({"a": "x", "b": [1]})"},
           {R"({"a": {"b": 1)", R"({"a": {"b": 1}})"},
           {R"("{\"a\": \"x\ny\"}"})", R"({"a":"x\ny"})"}}) {
    EXPECT_EQ(parse(rules_for(ToolForm::kHermes),
                    R"(<tool_call>{"name": "look", "arguments": )" + written + "</tool_call>"),
              (Words{"c:look", "a:" + meant}));
  }
  EXPECT_EQ(parse(rules_for(ToolForm::kLlama), "{\"parameters\": {\"a\": \"\n\"}, \"name\": \"look\"}"),
            (Words{"c:look", R"(a:{"a":"\n"})"}));
}

TEST(Reply, QwenXmlTypesComeThroughCombinationsOrFromTheValue) {
  const auto value_of = [](const std::string& schema, const std::string& text) {
    const ReplyRules rules{Thinking::kNever,
                           syntax_of(ToolForm::kQwenXml),
                           {{"f", std::make_shared<const Json>(Json::parse(schema))}}};
    const Words words =
        parse(std::make_shared<const ReplyRules>(rules),
              "<function=f><parameter=kind>b</parameter><parameter=x>" + text + "</parameter>");
    return Json::parse(words.at(1).substr(2))["x"];
  };
  const std::string text = R"({"properties": {"x": {"type": "string"}}})";
  for (const std::string& schema :
       {R"({"anyOf": [{}, )" + text + "]}", R"({"allOf": [{"$ref": "#"}, )" + text + "]}",
        R"({"$ref": "#/definitions/a", "definitions": {"a": {"oneOf": [)" + text + "]}}}",
        join(R"({"additionalProperties": {"type": "string"}})"),
        join(R"({"properties": {"x": {"allOf": [{"type": ["string", "integer"]}, {"type": "string"}]}}})"),
        join(R"({"oneOf": [{"properties": {"kind": {"const": "a"}, "x": {"type": "integer"}}},
                           {"properties": {"kind": {"const": "b"}, "x": {"type": "string"}}}]})")})
    EXPECT_EQ(value_of(schema, "12"), Json("12")) << schema;
  for (const char* schema :
       {"{}", R"({"properties": {"x": true}})", R"({"properties": {"x": {"$ref": "#/gone"}}})"}) {
    for (const char* json : {"12", "-1.5", "true", "null", R"({"a": [1]})"})
      EXPECT_EQ(value_of(schema, json), Json::parse(json));
    for (const char* word : {"007", "[draft]", "true story", "\"a\"", ""})
      EXPECT_EQ(value_of(schema, word), Json(word));
  }
  EXPECT_EQ(value_of(R"({"properties": {"x": {"type": "array"}}})", "['a', None]"), (Json{"a", nullptr}));
}

TEST(Reply, StringsStreamAsTheyCome) {
  for (const auto& [form, text] :
       {std::pair{ToolForm::kHermes, R"(<tool_call>{"name": "edit", "arguments": {"x": "so far)"},
        {ToolForm::kQwenXml, "<tool_call>\n<function=edit>\n<parameter=x>\nso far"},
        {ToolForm::kGemma, R"(<|tool_call>call:edit{x:<|"|>so far)"}}) {
    const auto rules = rules_for(form);
    ReplyParts parts;
    parse_reply(*rules)->push(text, parts);
    EXPECT_EQ(parts.back().text, R"({"x": "so far)");
  }
}

TEST(Reply, WholeCallsAreValidJsonWhateverIsWritten) {
  const Words pieces{"{",
                     "}",
                     "[",
                     "]",
                     ",",
                     ":",
                     "\"",
                     "'",
                     "\\",
                     "\\ud83d",
                     "\\u",
                     "\n",
                     " ",
                     "é",
                     "1",
                     "e",
                     "None",
                     "`",
                     "<",
                     "<|\"|>",
                     "<tool_call>",
                     "</tool_call>",
                     "<tool_call|>",
                     "<|end|>",
                     "<function=edit>",
                     "</function>",
                     "<parameter=tags>",
                     "<parameter=code>",
                     "</parameter>"};
  const std::pair<ToolForm, std::string> starts[] = {
      {ToolForm::kHermes, R"(<tool_call>{"name": "edit", "arguments": {)"},
      {ToolForm::kQwenXml, "<function=edit><parameter=x>"},
      {ToolForm::kGemma, "<|tool_call>call:edit{"},
      {ToolForm::kHarmony, " to=functions.edit<|message|>{"}};
  std::mt19937 random(1);
  int calls = 0;
  for (const auto& [form, start] : starts) {
    const auto rules = rules_for(form);
    for (int trial = 0; trial < 1000; ++trial) {
      std::string text = start;
      for (auto count = random() % 30; count > 0; --count) text += pieces[random() % pieces.size()];
      const auto parser = parse_reply(*rules);
      ReplyParts parts;
      parser->push(text, parts);
      parser->flush(trial % 2 == 0 ? Ending::kByModel : Ending::kCut, parts);
      if (parser->is_in_call()) parts.pop_back();
      for (const auto& [kind, json] : parts) {
        if (kind != ReplyPart::Kind::kArguments) continue;
        ASSERT_TRUE(try_parse_json(json).is_object()) << text << "\ngave " << json;
        JsonRepair repair;
        std::string again;
        for (const char byte : json) repair.take(byte, again);
        ASSERT_EQ(again, json);
        ++calls;
      }
    }
  }
  EXPECT_GT(calls, 1000);
}

TEST(Reply, StopStringsApplyOnlyToTheAnswer) {
  const auto check = [](ToolForm form, const Words& stops, const std::string& kept, const std::string& rest) {
    const auto rules = rules_for(form);
    const std::string text = kept + rest;
    for (std::size_t size = 1; size <= text.size(); ++size) {
      AnswerStops filter(stops, *rules);
      std::string passed;
      for (std::size_t at = 0; at < text.size(); at += size)
        passed += filter.push(text.substr(at, size), true);
      ASSERT_EQ(passed + filter.flush(true), kept);
      ASSERT_EQ(filter.stopped(), !rest.empty());
    }
  };
  check(ToolForm::kHermes, {"\n", "<"}, "\n<think>\na\n</think>\n\nb", "\nc");
  check(ToolForm::kHermes, {"ab", ">b"}, "<think>a</think>b", "");
  check(ToolForm::kHermes, {"th"}, "<", "thi");
  check(ToolForm::kHermes, {""}, "a", "");
  check(ToolForm::kGemma, {"t"}, "<|channel>thought\nt<channel|>a", "t");
  check(ToolForm::kHarmony, {"a"},
        "<|channel|>commentary<|message|>So" + kNext + "<|channel|>analysis<|message|>a" + kNext +
            "<|channel|>final<|message|>b",
        "a");
}

}  // namespace
}  // namespace forerun
