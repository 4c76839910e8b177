#include "text/stop_strings.h"

#include <gtest/gtest.h>

#include <random>

namespace forerun {
namespace {

TEST(StopStrings, HoldsBackOnlyWhatMayBecomeAStop) {
  StopStrings stops({"END", "\n\n"});
  EXPECT_EQ(stops.push("the E"), "the ");
  EXPECT_EQ(stops.push("N"), "");
  EXPECT_EQ(stops.push("try\n"), "ENtry");
  EXPECT_FALSE(stops.stopped());
  EXPECT_EQ(stops.flush(), "\n");
}

TEST(StopStrings, CutsAtTheFirstStopToEndHoweverTheTextArrives) {
  std::mt19937 random(1);
  const auto letters = [&](std::size_t count) {
    std::string text;
    while (text.size() < count) text += static_cast<char>('a' + random() % 3);
    return text;
  };
  int stopped = 0;
  for (int trial = 0; trial < 500; ++trial) {
    const std::vector<std::string> wanted{letters(5), letters(2 + random() % 3)};
    const std::string text = letters(30);
    std::string expected = text;
    for (std::size_t end = 1; end <= text.size() && expected == text; ++end) {
      for (const std::string& stop : wanted) {
        if (expected == text && text.substr(0, end).ends_with(stop)) expected.resize(end - stop.size());
      }
    }
    StopStrings stops(wanted);
    std::string passed;
    for (std::size_t at = 0, size = 0; at < text.size(); at += size) {
      size = random() % 8;
      passed += stops.push(text.substr(at, size));
    }
    ASSERT_EQ(passed + stops.flush(), expected);
    ASSERT_EQ(stops.stopped(), expected != text);
    stopped += stops.stopped() ? 1 : 0;
  }
  EXPECT_TRUE(stopped > 100 && stopped < 450) << stopped;
}

}  // namespace
}  // namespace forerun
