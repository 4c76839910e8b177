#include "io/json_lines.h"

#include <fmt/format.h>
#include <gmock/gmock.h>
#include <unistd.h>

#include <fstream>
#include <nlohmann/json.hpp>
#include <random>
#include <string>
#include <vector>

#include "forerun/error.h"

namespace forerun {
namespace {

using testing::ElementsAre;

// Returns each record as "line:value", or as "line:bad" if it does not parse.
std::vector<std::string> records_of(const std::string& text, bool with_lines = true) {
  const std::string path = testing::TempDir() + "forerun-records-" + std::to_string(getpid());
  std::ofstream(path) << text;
  JsonLines lines(path);
  std::filesystem::remove(path);
  std::vector<std::string> records;
  while (const auto record = lines.next()) {
    records.push_back(with_lines ? std::to_string(record->line) + ":" : "");
    try {
      records.back() += record->parse("it").dump();
    } catch (const Error&) {
      records.back() += "bad";
    }
  }
  return records;
}

Json random_object(std::mt19937& random, int depth) {
  constexpr std::string_view kLetters = "{}[],:\"\\\n a";
  Json object = Json::object();
  for (unsigned members = random() % 4; members > 0; --members) {
    std::string word;
    for (unsigned length = random() % 6; length > 0; --length) word += kLetters[random() % kLetters.size()];
    object[word] = word;
    if (depth > 0 && random() % 2 == 0) object[word] = Json::array({random_object(random, depth - 1), 1});
  }
  return object;
}

TEST(JsonLinesTest, EveryFormGivesTheSameRecords) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 100; ++trial) {
    Json objects = Json::array({{{"first", trial}}});
    for (unsigned count = random() % 5; count > 0; --count) objects.push_back(random_object(random, 2));
    std::vector<std::string> expected;
    std::vector<std::string> forms{"", "", "", "", objects.dump(), "\xEF\xBB\xBF" + objects.dump(2) + "\n"};
    for (const Json& object : objects) {
      expected.push_back(object.dump());
      forms[0] += object.dump() + "\n";
      forms[1] += "\xEF\xBB\xBF" + object.dump() + "\r\n \r\n";
      forms[2] += object.dump() + "\r";
      forms[3] += object.dump(1, '\t') + "\r\n";
    }
    for (const std::string& form : forms) EXPECT_EQ(records_of(form, false), expected) << form;
  }
}

TEST(JsonLinesTest, ALineThatIsCutAnywhereHarmsNoOther) {
  const std::string whole = R"({"a": [{"b": "c\"}"}, {}], "d": 1})";
  for (std::size_t cut = 1; cut < whole.size(); ++cut) {
    const std::string damaged = whole.substr(0, cut) + "\n";
    EXPECT_THAT(records_of(fmt::format("{0}{{}}\n{0}{{}}", damaged)),
                ElementsAre("1:bad", "2:{}", "3:bad", "4:{}"));
  }
}

TEST(JsonLinesTest, RecordsKnowTheirLines) {
  EXPECT_THAT(records_of("\n[\n {\n },\n\n {},\n]\n[{}]"), ElementsAre("3:{}", "6:{}", "8:{}"));
  EXPECT_THAT(records_of("{}\n[{},{}]\n"), ElementsAre("1:{}", "2:[{},{}]"));
}

TEST(JsonLinesTest, AnArrayThatIsCutSaysSo) {
  EXPECT_THAT(records_of("[{},\n{}"), ElementsAre("1:{}", "2:{}", "2:bad"));
}

TEST(PythonJsonTest, OnlyBareNonFiniteNumbersAreQuoted) {
  EXPECT_EQ(repair_python_json(R"({"NaN \" NaN":[NaN,-Infinity, Infinity,-1]})"),
            R"({"NaN \" NaN":["NaN","-Infinity", "Infinity",-1]})");
}

}  // namespace
}  // namespace forerun
