#include "base/notices.h"

#include <gmock/gmock.h>

#include <string>
#include <vector>

namespace forerun {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

class Notices : public testing::Test {
 protected:
  static std::string odd_field(int number) { return "a request's field \"x" + std::to_string(number) + '"'; }

  double now_ = 0;
  std::vector<std::string> told_;
  Notify notify_ =
      each_once([this](const std::string& text) { told_.push_back(text); }, [this] { return now_; });
};

TEST_F(Notices, EachIsToldOnce) {
  for (const char* notice : {"a", "b", "a"}) notify_(notice);
  EXPECT_THAT(told_, ElementsAre("a", "b"));
}

TEST_F(Notices, AFloodHidesNoOtherKindAndItsOwnOnlyForASecond) {
  for (int i = 0; i < 10000; ++i) notify_(odd_field(i));
  EXPECT_EQ(told_.size(), 128U);
  EXPECT_THAT(told_.back(), HasSubstr("limited to one a second"));
  notify_("a request's prediction is not used");
  EXPECT_EQ(told_.back(), "a request's prediction is not used");
  now_ = 1;
  notify_(odd_field(9999));
  EXPECT_THAT(told_.back(), HasSubstr("x9999"));
}

TEST_F(Notices, TheyNeverStopForGood) {
  for (int i = 0; i < 10000; ++i, ++now_) notify_(odd_field(i));
  EXPECT_EQ(told_.size(), 10000U);
}

TEST_F(Notices, AFloodOfKindsIsBoundedToo) {
  for (int i = 1; i < 900; ++i) notify_(std::string(i, 'x'));
  EXPECT_LT(told_.size(), 200U);
  now_ = 1;
  notify_("another kind");
  EXPECT_EQ(told_.back(), "another kind");
}

TEST_F(Notices, TheyAreShortAndPrintable) {
  notify_("a\n\x1b[2J\x7f\u009b\u2028 é£✓");
  notify_(std::string(999, 'x') + "é" + std::string(5000, 'y'));
  EXPECT_THAT(told_,
              ElementsAre(R"(a\x0a\x1b[2J\x7f\xc2\x9b\xe2\x80\xa8 é£✓)", std::string(999, 'x') + "..."));
}

}  // namespace
}  // namespace forerun
