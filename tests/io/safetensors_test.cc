#include "io/safetensors.h"

#include <fmt/core.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cstdlib>
#include <ctime>
#include <fstream>
#include <thread>

#include "forerun/error.h"

namespace forerun {
namespace {

namespace fs = std::filesystem;
using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;

std::string entry(const std::string& name, const char* dtype, const char* shape, int start, int end) {
  return fmt::format(R"("{}":{{"dtype":"{}","shape":[{}],"data_offsets":[{},{}]}})", name, dtype, shape,
                     start, end);
}

std::string pack(const std::string& entries, const std::string& data) {
  const std::uint64_t length = entries.size() + 2;
  return std::string(reinterpret_cast<const char*>(&length), sizeof length) + "{" + entries + "}" + data;
}

std::string read(const Checkpoint& checkpoint, const std::string& name, std::size_t offset,
                 std::size_t size) {
  std::string out(size, '\0');
  checkpoint.read(*checkpoint.find(name), offset, std::as_writable_bytes(std::span(out)));
  return out;
}

class Safetensors : public testing::Test {
 protected:
  void SetUp() override {
    std::string pattern = testing::TempDir() + "safetensors-XXXXXX";
    ASSERT_NE(mkdtemp(pattern.data()), nullptr);
    folder_ = pattern;
  }
  void TearDown() override { fs::remove_all(folder_); }

  void write(const std::string& name, const std::string& content) const {
    std::ofstream(folder_ / name, std::ios::binary) << content;
  }

  std::string refusal() const {
    try {
      const Checkpoint checkpoint(folder_);
    } catch (const Error& error) {
      return error.what();
    }
    return "opened";
  }

  std::string refusal_of(const std::string& content, const char* name = kWeightsFile) const {
    write(name, content);
    return refusal();
  }

  fs::path folder_;
};

TEST_F(Safetensors, ReadsOneFile) {
  write(kWeightsFile, pack(R"("__metadata__":{"format":"pt"},)" + entry("w", "BF16", "2,3", 0, 12) + "," +
                               entry("empty", "F32", "0,5", 12, 12) + "," + entry("a", "I64", "", 12, 20),
                           "abcdefghijkl01234567"));
  const Checkpoint checkpoint(folder_);
  EXPECT_THAT(checkpoint.names(), ElementsAre("a", "empty", "w"));
  EXPECT_EQ(checkpoint.find("absent"), nullptr);
  EXPECT_EQ(checkpoint.find("w")->dtype, "BF16");
  EXPECT_THAT(checkpoint.find("w")->shape, ElementsAre(2, 3));
  EXPECT_EQ(checkpoint.find("w")->bytes, 12);
  EXPECT_EQ(read(checkpoint, "w", 6, 4), "ghij");
  EXPECT_EQ(read(checkpoint, "a", 0, 8), "01234567");
  EXPECT_EQ(read(checkpoint, "empty", 0, 0), "");
  EXPECT_DEATH(read(checkpoint, "w", 9, 4), "byte_offset");
}

TEST_F(Safetensors, ThreadsReadAtOnce) {
  write(kWeightsFile, pack(entry("w", "U8", "4", 0, 4), "abcd"));
  const Checkpoint checkpoint(folder_);
  std::vector<std::jthread> threads(4);
  for (int i = 0; i < 4; ++i) {
    threads[i] = std::jthread([&, i] {
      for (int n = 0; n < 2000; ++n) ASSERT_EQ(read(checkpoint, "w", i, 1)[0], 'a' + i);
    });
  }
}

TEST_F(Safetensors, TheIndexDecides) {
  write("1.safetensors", pack(entry("a", "U8", "1", 0, 1) + "," + entry("b", "U8", "1", 1, 2), "Ax"));
  write("2.safetensors", pack(entry("b", "U8", "1", 0, 1) + "," + entry("c", "U8", "1", 1, 2), "By"));
  write("consolidated.safetensors", "stray");
  write(kWeightsFile, "stray");
  write(kShardIndexFile, R"({"weight_map":{"a":"1.safetensors","b":"2.safetensors"}})");
  const Checkpoint checkpoint(folder_);
  EXPECT_THAT(checkpoint.names(), ElementsAre("a", "b"));
  EXPECT_EQ(read(checkpoint, "a", 0, 1) + read(checkpoint, "b", 0, 1), "AB");
}

TEST_F(Safetensors, RefusesBadIndexes) {
  write("1.safetensors", pack(entry("a", "U8", "1", 0, 1), "A"));
  const std::pair<const char*, const char*> cases[] = {
      {R"({"weight_map":{"a":"1.safetensors","b":"2.safetensors"}})", "2.safetensors is missing"},
      {R"({"weight_map":{"b":"1.safetensors"}})", "1.safetensors lacks tensor b"},
      {R"({"weight_map":{"a":"../1.safetensors"}})", "not a file inside"},
      {R"({"weight_map":{"a":"/1.safetensors"}})", "not a file inside"},
      {R"({"weight_map":{"a":""}})", "not a file inside"},
      {R"({"weight_map":{"a":1}})", "no file for tensor a"},
      {R"({"weight_map":[1]})", "no weight_map"},
      {R"({"weight_map":{}})", "no weight_map"},
      {R"({"weight_map":)", "not a JSON object"}};
  for (const auto& [index, reason] : cases)
    EXPECT_THAT(refusal_of(index, kShardIndexFile), HasSubstr(reason));
}

TEST_F(Safetensors, RefusesEveryTruncation) {
  const std::string whole = pack(entry("w", "F32", "2", 0, 8), "01234567");
  for (std::size_t size = 0; size < whole.size(); ++size) {
    EXPECT_THAT(refusal_of(whole.substr(0, size)), AllOf(HasSubstr("truncated"), HasSubstr("download")));
  }
}

TEST_F(Safetensors, BlamesTheTargetOfALink) {
  fs::create_symlink("blob", folder_ / kWeightsFile);
  EXPECT_THAT(refusal_of("abc", "blob"), HasSubstr("/blob and download it again"));
}

TEST_F(Safetensors, ReportsAFileThatShrinksLater) {
  write(kWeightsFile, pack(entry("w", "U8", "4", 0, 4), "abcd"));
  const Checkpoint checkpoint(folder_);
  fs::resize_file(folder_ / kWeightsFile, 8);
  EXPECT_THROW(read(checkpoint, "w", 0, 4), Error);
}

TEST_F(Safetensors, RefusesBadHeaders) {
  const std::pair<std::string, const char*> cases[] = {
      {"nonsense", "header is not a JSON object"},
      {R"("w":)" + std::string(100'000, '[') + std::string(100'000, ']'), "w has no dtype"},
      {R"("w":{"dtype":4})", "w has no dtype"},
      {R"("w":{"dtype":"U8","shape":4})", "w has no shape"},
      {R"("w":{"dtype":"U8","shape":[4]})", "w has no data_offsets"},
      {R"("w":{"dtype":"U8","shape":[4],"data_offsets":[4]})", "not a start and an end"},
      {entry("w", "U8", "4", 4, 0), "not a start and an end"},
      {entry("w", "U8", "4", -4, 0), "whole numbers"},
      {entry("w", "U8", "-2,-2", 0, 4), "whole numbers"},
      {entry("w", "U8", "4.0", 0, 4), "whole numbers"},
      {entry("w", "U8", "9223372036854775808", 0, 4), "whole numbers"},
      {entry("w", "F32", "4611686018427387905", 0, 4), "overflows"},
      {entry("w", "F32", "2,2", 0, 4), "F32 [2, 2], which disagrees with its 4 bytes"},
      {entry("w", "F4", "9", 0, 4), "disagrees"},
      {entry("w", "Q3", "4", 0, 4), "unknown dtype Q3"},
      {entry("a", "U8", "3", 0, 3) + "," + entry("b", "U8", "2", 2, 4), "b overlaps"},
      {entry("w", "U8", "2", 2, 4), "gap before tensor w"},
      {entry("w", "U8", "2", 0, 2), "where its header describes"}};
  for (const auto& [entries, reason] : cases) {
    EXPECT_THAT(refusal_of(pack(entries, "abcd")), AllOf(HasSubstr(reason), HasSubstr(kWeightsFile)));
  }
}

TEST_F(Safetensors, NamesWhatIsThereInstead) {
  EXPECT_THAT(refusal(), HasSubstr("has no model.safetensors"));
  EXPECT_THAT(refusal_of("", "pytorch_model.bin"), HasSubstr("save_pretrained"));
  EXPECT_THAT(refusal_of("", "consolidated.safetensors"), HasSubstr("consolidated.safetensors cannot"));
  EXPECT_THAT(refusal_of("version https://git-lfs.github.com/spec/v1\n"), HasSubstr("git lfs pull"));
  EXPECT_THAT(refusal_of("<!DOCTYPE html>"), HasSubstr("does not start with a safetensors header"));
  fs::remove_all(folder_);
  EXPECT_THAT(refusal(), HasSubstr("cannot read the model folder"));
}

TEST_F(Safetensors, OpeningTakesLinearTime) {
  const auto seconds_for = [&](int count) {
    std::string entries = R"("__metadata__":{})", map;
    for (int i = 0; i < count; ++i) {
      entries += "," + entry(fmt::format("expert.{}", i), "U8", "1", i, i + 1);
      map += fmt::format(R"({}"expert.{}":"1.safetensors")", i == 0 ? "" : ",", i);
    }
    write("1.safetensors", pack(entries, std::string(count, 'x')));
    write(kShardIndexFile, R"({"weight_map":{)" + map + "}}");
    const std::clock_t start = std::clock();
    EXPECT_EQ(Checkpoint(folder_).names().size(), count);
    return static_cast<double>(std::clock() - start) / CLOCKS_PER_SEC;
  };
  // Twenty times the tensors: a quadratic reader needs 400 times as long.
  EXPECT_LT(seconds_for(100'000), 100 * seconds_for(5'000));
}

}  // namespace
}  // namespace forerun
