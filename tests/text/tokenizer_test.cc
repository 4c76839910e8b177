// Tests what the comparison with `tokenizers` in tests/python cannot see: errors, streaming and threads.
#include "text/tokenizer.h"

#include <fmt/core.h>
#include <gmock/gmock.h>
#include <unistd.h>

#include <fstream>
#include <thread>

#include "forerun/error.h"
#include "text/detokenizer.h"

namespace forerun {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

// "â", "Ĥ" and "¬" spell the three bytes of "€".
constexpr std::string_view kModel = R"("model": {"merges": ["a b"], "vocab": {"a": 0, "b": 1, "ab": 2,
    "â": 3, "Ĥ": 4, "¬": 5, "<0xC3>": 6, "<0xA9>": 7, "▁a": 8, "Ġ": 10}})";

std::string with_model(std::string_view fields) { return fmt::format("{{{}, {}}}", fields, kModel); }

std::string splitting_on(std::string_view regex) {
  return with_model(fmt::format(
      R"("pre_tokenizer": {{"type": "Split", "behavior": "Isolated", "pattern": {{"Regex": "{}"}}}})",
      regex));
}

Tokenizer load(std::string_view content) {
  struct TemporaryFile {
    std::string path = fmt::format("{}tokenizer-{}.json", testing::TempDir(), getpid());
    ~TemporaryFile() { unlink(path.c_str()); }
  } file;
  std::ofstream(file.path) << content;
  return Tokenizer(file.path);
}

std::string refusal(std::string_view content) {
  try {
    load(content);
  } catch (const Error& error) {
    return error.what();
  }
  return "loaded";
}

std::vector<std::string> stream(Detokenizer detokenizer, const std::vector<Token>& tokens) {
  std::vector<std::string> strings;
  strings.reserve(tokens.size() + 1);
  for (const Token token : tokens) strings.push_back(detokenizer.push(token));
  strings.push_back(detokenizer.flush());
  return strings;
}

TEST(Tokenizer, EncodesTheStartOfATextExactly) {
  const std::filesystem::path seeds =
      std::filesystem::path(__FILE__).parent_path() / "../fuzz/seeds/tokenizer";
  const std::string text = "<s> ab, the [SEP] a<s>b  é€ ab\n abab the end";
  const std::vector<std::size_t> plain{text.find("<s>b")};
  // Merging gives the added token "ab", which plain text must spell out.
  const Tokenizer spelling = load(with_model(R"("added_tokens": [{"id": 2, "content": "ab", "special": true}],
      "pre_tokenizer": {"type": "Split", "behavior": "Removed", "pattern": {"String": " "}})"));
  EXPECT_THAT(spelling.encode_start("ab ab", 1, std::vector<std::size_t>{0, 3}), ElementsAre(0));
  for (const char* name : {"byte_level.json", "metaspace.json", "word_piece.json"}) {
    const Tokenizer tokenizer(seeds / name);
    for (std::vector<Token> start = tokenizer.encode(text, false, plain); !start.empty(); start.pop_back())
      EXPECT_EQ(tokenizer.encode_start(text, start.size(), plain), start) << name;
  }
}

TEST(Tokenizer, NamesWhatItRefuses) {
  const std::pair<std::string, const char*> cases[] = {
      {with_model(R"("normalizer": {"type": "Precompiled"})"), R"(normalizer.type is "Precompiled")"},
      {with_model(R"("pre_tokenizer": {"type": "Sequence", "pretokenizers": [{"type": "Whitespace"}]})"),
       R"(pre_tokenizer.pretokenizers[0].type is "Whitespace")"},
      {with_model(R"("post_processor": {"type": "RobertaProcessing"})"), "RobertaProcessing"},
      {with_model(R"("decoder": {"type": "CTC"})"), "CTC"},
      {with_model(
           R"("decoder": {"type": "Sequence", "decoders": [{"type": "Fuse"}, {"type": "ByteLevel"}]})"),
       "cannot be streamed"},
      {with_model(R"("added_tokens": [{"content": "<s>"}])"), "another token's id"},
      {R"({"model": {"type": "Unigram", "vocab": [["a", 0.5]]}})", "Unigram"},
      {R"({"model": {"vocab": {"a": 0}}})", "model.merges is missing"},
      {R"({"model": {"vocab": {"a": 0}, "merges": [], "dropout": 0.1}})", "model.dropout is 0.1"},
      {R"({"model": {"vocab": {"a": 0}, "merges": [], "end_of_word_suffix": "</w>"}})", "</w>"},
      {R"({"model": {"vocab": {"a": 0}, "merges": ["a a"]}})", R"(model.merges[0] needs "aa")"},
      {R"({"model": {"vocab": {"a": 0}, "merges": [["a"]]}})", "model.merges[0] must be two tokens"},
      {R"({"model": {"vocab": {"a": 0, "b": 0}, "merges": []}})", "id 0 to both"},
      {R"({"model": {"vocab": {"a": 4000000000}, "merges": []}})", R"(must give "a" an id)"},
      {splitting_on("[a-z&&[^b]]"), "class intersection"},
      {splitting_on("a{1,3}+"), "repeated {} interval"},
      {splitting_on("(?i:st)"), "while ignoring case"},
      {splitting_on(R"(\\h)"), R"(uses \h)"},
      {splitting_on("(a"), "cannot compile"},
      {std::string(100000, '['), "nests deeper"},
  };
  for (const auto& [content, message] : cases) EXPECT_THAT(refusal(content), HasSubstr(message));
}

TEST(Tokenizer, RefusesEveryTruncatedFile) {
  const std::string content = splitting_on("b");
  for (size_t size = 0; size < content.size(); ++size) {
    EXPECT_THAT(refusal(content.substr(0, size)), HasSubstr("not valid JSON"));
  }
  EXPECT_EQ(load(content).size(), 11);
}

TEST(Tokenizer, RefusesStepsThatKeepDoublingTheText) {
  const auto encode = [](std::string_view part, std::string_view members, std::string_view step) {
    std::string steps(step);
    for (int i = 1; i < 20; ++i) steps.append(",").append(step);
    load(with_model(fmt::format(R"("{}": {{"type": "Sequence", "{}": [{}]}})", part, members, steps)))
        .encode("é", false);
  };
  const auto grows = testing::ThrowsMessage<Error>(HasSubstr("grows"));
  constexpr const char* kReplace = R"({"type": "Replace", "pattern": {"String": "é"}, "content": "éé"})";
  EXPECT_THAT([&] { encode("normalizer", "normalizers", kReplace); }, grows);
  EXPECT_THAT([&] { encode("pre_tokenizer", "pretokenizers", R"({"type": "ByteLevel"})"); }, grows);
  EXPECT_THAT([&] { encode("decoder", "decoders", kReplace); },
              testing::ThrowsMessage<Error>(HasSubstr("thousand times")));
}

TEST(Tokenizer, RefusesInvalidUtf8) {
  const Tokenizer tokenizer = load(splitting_on("b"));
  for (const char* text : {"a\xFF", "\xE2\x82", "\xC0\x80", "\xED\xA0\x80", "\xF4\x90\x80\x80"}) {
    EXPECT_THROW(tokenizer.encode(text, false), Error);
  }
}

TEST(Tokenizer, IsSharedByThreads) {
  const Tokenizer tokenizer = load(splitting_on("a+b"));
  std::vector<std::jthread> threads;
  for (int length = 1; length <= 4; ++length) {
    threads.emplace_back([&tokenizer, length] {
      std::vector<Token> expected(length, 0);
      expected.back() = 2;
      for (int i = 0; i < 2000; ++i)
        ASSERT_EQ(tokenizer.encode(std::string(length, 'a') + "b", true), expected);
    });
  }
}

TEST(Detokenizer, HoldsOnlyAnIncompleteCharacter) {
  const Tokenizer tokenizer = load(with_model(R"("decoder": {"type": "ByteLevel"})"));
  EXPECT_THAT(stream({tokenizer, false}, {0, 3, 4, 5, 5, 3, 4, 1, 3}),
              ElementsAre("a", "", "", "€", "\uFFFD", "", "", "\uFFFDb", "", "\uFFFD"));
}

TEST(Detokenizer, SkipsIdsWithoutAToken) {
  const Tokenizer tokenizer = load(with_model(R"("decoder": {"type": "ByteLevel"})"));
  EXPECT_THAT(stream({tokenizer, false}, {3, 9, 4, 11, -1, 5}), ElementsAre("", "", "", "", "", "€", ""));
}

TEST(Detokenizer, HoldsARunOfByteTokensUntilItEnds) {
  const Tokenizer tokenizer = load(with_model(R"("decoder": {"type": "ByteFallback"})"));
  EXPECT_THAT(stream({tokenizer, false}, {6, 7, 0, 6, 7, 7}),
              ElementsAre("", "", "éa", "", "", "", "\uFFFD\uFFFD\uFFFD"));
}

TEST(Detokenizer, KeepsTheLeadingSpaceOfAContinuation) {
  const Tokenizer tokenizer = load(with_model(R"("decoder": {"type": "Metaspace", "replacement": "▁"})"));
  EXPECT_THAT(stream({tokenizer, false}, {8, 8}), ElementsAre("a", " a", ""));
  EXPECT_THAT(stream({tokenizer, true}, {8, 8}), ElementsAre(" a", " a", ""));
}

}  // namespace
}  // namespace forerun
