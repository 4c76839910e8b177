#include "text/chat_template.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <fstream>
#include <nlohmann/json.hpp>
#include <thread>

#include "forerun/error.h"
#include "text/special_tokens.h"

namespace forerun {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::Pair;
using testing::ThrowsMessage;

class ChatTemplateTest : public testing::Test {
 protected:
  void SetUp() override {
    std::string name = testing::TempDir() + "chat_template_XXXXXX";
    ASSERT_NE(mkdtemp(name.data()), nullptr);
    folder = name;
  }
  void TearDown() override { std::filesystem::remove_all(folder); }

  void write(const char* name, const std::string& text) const { std::ofstream(folder / name) << text; }

  std::string render(const Json& variables = Json::object()) const {
    const auto chat = ChatTemplate::load(folder);
    return chat ? chat->render(Json::array(), variables) : "no template";
  }

  std::filesystem::path folder;
};

TEST_F(ChatTemplateTest, AFolderMayHaveNone) {
  EXPECT_FALSE(ChatTemplate::load(folder));
  EXPECT_TRUE(read_special_tokens(folder).empty());
  write("tokenizer_config.json", R"({"chat_template": null})");
  EXPECT_FALSE(ChatTemplate::load(folder));
}

TEST_F(ChatTemplateTest, TheFileOutranksTheConfigAndBothMayHaveAByteOrderMark) {
  write("tokenizer_config.json", "\uFEFF{\"chat_template\": \"config\"}");
  EXPECT_EQ(render(), "config");
  write("chat_template.jinja", "\uFEFFfile\r\n");
  EXPECT_EQ(render(), "file");
}

TEST_F(ChatTemplateTest, ToolsChooseAmongNamedTemplates) {
  write("tokenizer_config.json", R"({"chat_template": [{"name": "tool_use", "template": "tools"},
      {"name": "rag", "template": "{% broken"}, {"name": "default", "template": "plain"}]})");
  EXPECT_EQ(render(), "plain");
  EXPECT_EQ(render({{"tools", nullptr}}), "plain");
  EXPECT_EQ(render({{"tools", Json::array()}}), "tools");
  write("tokenizer_config.json", R"({"chat_template": [{"name": "rag", "template": ""}]})");
  EXPECT_THAT([&] { render(); }, ThrowsMessage<Error>(HasSubstr("named 'default'")));
  write("tokenizer_config.json", R"({"chat_template": [3]})");
  EXPECT_THAT([&] { render(); }, ThrowsMessage<Error>(HasSubstr("must be a string or a list")));
}

TEST_F(ChatTemplateTest, ATemplateThatDoesNotParseStillLoads) {
  write("chat_template.jinja", "one\n{% include 'other' %}");
  EXPECT_TRUE(ChatTemplate::load(folder));
  EXPECT_THAT([&] { render(); }, ThrowsMessage<Error>(HasSubstr("line 2: the tag 'include'")));
}

TEST_F(ChatTemplateTest, SpecialTokensAreStringsOrObjectsOrNull) {
  write("tokenizer_config.json", R"({"bos_token": {"content": "<s>"}, "eos_token": "</s>", "pad_token": null,
      "add_bos_token": true, "chat_template": "{{ bos_token }}{{ pad_token }}{{ eos_token }}"})");
  EXPECT_THAT(read_special_tokens(folder), ElementsAre(Pair("bos_token", "<s>"), Pair("eos_token", "</s>")));
  EXPECT_EQ(render({{"eos_token", "!"}}), "<s>!");
}

TEST_F(ChatTemplateTest, RefusesBytesThatAreNotText) {
  write("chat_template.jinja", "{{ name }}");
  EXPECT_THAT([&] { render({{"name", "\xFF"}}); }, ThrowsMessage<Error>(HasSubstr("UTF-8")));
  write("chat_template.jinja", "\xFF");
  EXPECT_THAT([&] { render(); }, ThrowsMessage<Error>(HasSubstr("UTF-8")));
}

// Each expression takes few steps but would run for minutes or hours. To keep the test short, `start` first
// spends 99% of the budget on reading a string.
TEST_F(ChatTemplateTest, WorkInsideOneExpressionCounts) {
  const std::string start =
      "{% set t = 'a' * 10 ** 6 %}{% for i in range(12670) %}{% set u = t %}{% endfor %}";
  write("chat_template.jinja", start);
  EXPECT_EQ(render(), "");
  for (const char* expression :
       {"range(99999)|unique", "([[1]] * 99999)|sum(start=[])", "range(99999)|select('in', range(99999))",
        "range(9999)|sort(attribute=',' * 9999)", "t ~ 'b' in t * 9", "(t * 9).rfind(t ~ 'b')",
        "t.strip('b' * 10 ** 7 ~ 'a')", "range(9999)|join(attribute=t)"}) {
    write("chat_template.jinja", start + "{% set u = " + expression + " %}");
    EXPECT_THAT([&] { render(); }, ThrowsMessage<Error>(HasSubstr("steps"))) << expression;
  }
}

TEST_F(ChatTemplateTest, WhatIsHeldAtOnceCounts) {
  for (const char* source :
       {"{% for i in range(12) %}{% set ns = namespace(t='a' * 6 * 10 ** 7) %}{% endfor %}",
        "{% macro f() %}{{ 'a' * 10 ** 7 }}{{ f() }}{% endmacro %}{{ f() }}"}) {
    write("chat_template.jinja", source);
    EXPECT_THAT([&] { render(); }, ThrowsMessage<Error>(HasSubstr("512 MiB at once"))) << source;
  }
}

TEST_F(ChatTemplateTest, ThreadsShareOneTemplate) {
  write("chat_template.jinja",
        "{% set ns = namespace(sum=0) %}{% for i in range(5000) %}{% set ns.sum = ns.sum + messages[0] %}"
        "{% endfor %}{{ ns.sum }}");
  const auto chat = ChatTemplate::load(folder);
  std::vector<std::string> texts(3);
  std::vector<std::jthread> threads(3);
  for (int i = 0; i < 3; ++i) {
    threads[i] = std::jthread([&, i] { texts[i] = chat ? chat->render(Json::array({i}), {}) : ""; });
  }
  threads.clear();
  EXPECT_THAT(texts, ElementsAre("0", "5000", "10000"));
}

}  // namespace
}  // namespace forerun
