#include <arpa/inet.h>
#include <fmt/format.h>
#include <gmock/gmock.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include <fstream>
#include <random>
#include <regex>

#include "base/stopwatch.h"
#include "forerun/error.h"
#include "io/files.h"
#include "io/link_reader.h"

namespace forerun {
namespace {

using std::chrono::milliseconds;
using testing::HasSubstr;

// What `action` returns, or its error.
template <class Action>
std::string result_or_error(const Action& action) {
  try {
    return action();
  } catch (const Error& error) {
    return error.what();
  }
}

std::string random_join(std::mt19937& random, const std::vector<std::string>& pieces, unsigned most) {
  std::string text;
  for (auto left = random() % (most + 1); left > 0; --left) text += pieces[random() % pieces.size()];
  return text;
}

// The tests of LinkRules on hosts only parse text.
TEST(LinkRules, MatchesHostsAndPortsExactly) {
  const LinkRules rules({"A.test", "b.test:8080", "c.test:443"}, "");
  const auto check = [&](const char* link) {
    return result_or_error([&] { return rules.check_web_link(link).url; });
  };
  EXPECT_EQ(check("HTTPS://a.test/é b.png?c=d"), "https://a.test/%C3%A9%20b.png?c=d");
  for (const char* link : {"http://a.TEST/", "https://a.test:443/", "http://b.test:8080/", "https://c.test/"})
    EXPECT_EQ(check(link), link);
  for (const char* link : {"http://a.test:8080/", "http://b.test/", "http://c.test/", "http://x.a.test/",
                           "http://a.test.x.test/", "http://x.test/a.test", "http://x.test#@a.test/"})
    EXPECT_THAT(check(link), HasSubstr("--allowed-media-domains")) << link;
  for (const char* link : {"http://a.test@x.test/", "http://me:word@a.test/"})
    EXPECT_THAT(check(link), HasSubstr("a user name")) << link;
  for (const char* link : {"ftp://a.test/", "a.test/", "http://", "http://a.test:99999/"})
    EXPECT_THAT(check(link), HasSubstr("not a valid URL")) << link;

  const auto redirect = [&](const char* target) {
    return result_or_error([&] { return rules.check_redirect({"http://a.test/", "a.test"}, target).url; });
  };
  EXPECT_EQ(redirect("https://a.test/b"), "https://a.test/b");
  EXPECT_THAT(redirect("http://b.test:8080/"), HasSubstr("redirects away"));
  EXPECT_THAT(redirect("ftp://a.test/"), HasSubstr("redirects away"));
  EXPECT_THAT(redirect("http://a.test:81/"), HasSubstr("--allowed-media-domains"));
}

TEST(LinkRules, RandomLinksPassOnlyWithTheAllowedHost) {
  const LinkRules rules({"a.test"}, "");
  const std::vector<std::string> pieces{"a.test", "A.TEST", "x.test", "@",    ":",  ":80", ":81", "/",
                                        "\\",     "?",      "#",      ".",    "%",  "%2e", "%40", "[",
                                        "]",      " ",      "\r\n",   "\xFF", "。", {'\0'}};
  const std::regex allowed("http://a\\.test(:0*80)?/[!-~]*", std::regex::icase);
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  int passed = 0;
  for (int i = 0; i < 4000; ++i) {
    const std::string link =
        "http://" + random_join(random, pieces, 3) + "a.test" + random_join(random, pieces, 3);
    const std::string url = result_or_error([&] { return rules.check_web_link(link).url; });
    if (!url.starts_with("http")) continue;
    ++passed;
    EXPECT_TRUE(std::regex_match(url, allowed)) << link << " gives " << url;
  }
  EXPECT_GT(passed, 200);
}

class LinkedFiles : public testing::Test {
 protected:
  LinkedFiles() {
    fs::create_directories(media_ / "sub");
    fs::create_directories(parent_ / "media2");
    std::ofstream(media_ / "a") << "inside";
    std::ofstream(media_ / "é b") << "spaced";
    for (const char* name : {"a", "media2/a"}) std::ofstream(parent_ / name) << "outside";
    fs::create_symlink(media_ / "a", media_ / "sub/a");
    fs::create_symlink("../a", media_ / "leak");
    fs::create_symlink("..", media_ / "up");
    fs::create_symlink("loop", media_ / "loop");
    fs::create_symlink("media", parent_ / "alias");
    mkfifo((media_ / "fifo").c_str(), 0600);
  }
  ~LinkedFiles() override { fs::remove_all(root_); }

  std::string link_to(const std::string& path) const { return "file://" + parent_.string() + '/' + path; }
  std::string read(const LinkRules& rules, const std::string& path) const {
    return result_or_error([&] { return LinkReader(rules, {100}).file_of(link_to(path)); });
  }

  const fs::path root_ = fmt::format("{}links-{}", testing::TempDir(), getpid());
  const fs::path parent_ = root_ / "1/2/3/4/5";  // so that no path of these tests leaves root_
  const fs::path media_ = parent_ / "media";
};

TEST_F(LinkedFiles, OnlyRegularFilesInsideTheFolderAreRead) {
  const LinkRules rules({}, parent_ / "alias/");
  for (const char* path : {"alias/a", "media/a", "media/sub/a", "media/sub/%2e%2e/a"})
    EXPECT_EQ(read(rules, path), "inside") << path;
  for (const char* path : {"media/é b", "media/%C3%A9%20b"}) EXPECT_EQ(read(rules, path), "spaced") << path;
  const std::string missing = read(rules, "media/missing");
  EXPECT_THAT(missing, HasSubstr("no regular file inside --allowed-local-media-path"));
  for (const char* path : {"a", "missing", "media2/a", "media/../a", "media/%2e%2e%2fa", "media/leak",
                           "media/up/a", "media/up/missing", "media/loop", "media/fifo", "media/sub"})
    EXPECT_EQ(read(rules, path), missing) << path;
  EXPECT_THAT(read(rules, "media/a%00b"), HasSubstr("not a valid URL"));
  EXPECT_THAT(read({}, "media/a"), HasSubstr("does not fetch local files"));
}

TEST_F(LinkedFiles, RandomPathsStayInsideTheFolder) {
  const LinkRules rules({}, media_);
  const std::vector<std::string> pieces{"../",     "%2e%2e/", "..%2f", "./",    "/",     "sub/",
                                        "up/",     "loop/",   "leak",  "leak#", "fifo?", "media/",
                                        "media2/", "%00",     "%",     "\\"};
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  int inside = 0;
  for (int i = 0; i < 4000; ++i) {
    const std::string path = "media/" + random_join(random, pieces, 5) + 'a';
    const std::string result = read(rules, path);
    inside += static_cast<int>(result == "inside");
    EXPECT_TRUE(result == "inside" || result.starts_with("its link ")) << path << " gives " << result;
  }
  EXPECT_GT(inside, 200);
}

TEST_F(LinkedFiles, BytesAndLinksAreLimited) {
  const LinkRules rules({}, media_);
  const auto third_read = [&](LinkLimits limits) {
    LinkReader reader(rules, limits);
    return result_or_error([&] {
      for (int i = 0; i < 2; ++i) reader.file_of(link_to("media/a"));
      return reader.file_of(link_to("media/a"));
    });
  };
  EXPECT_EQ(third_read({.file_bytes = 6, .request_bytes = 18, .links = 3}), "inside");
  EXPECT_THAT(third_read({.file_bytes = 5}), HasSubstr("its file is over 5 bytes"));
  EXPECT_THAT(third_read({.file_bytes = 6, .request_bytes = 17}), HasSubstr("over 17 bytes in all"));
  EXPECT_THAT(third_read({.file_bytes = 6, .links = 2}), HasSubstr("over 2 links"));
}

TEST(LinkReader, ASilentHostUsesUpTheLinksTimeAndThenTheRequests) {
  const int listener = socket(AF_INET, SOCK_STREAM, 0);
  sockaddr_in address{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  socklen_t size = sizeof address;
  ASSERT_EQ(bind(listener, reinterpret_cast<sockaddr*>(&address), size), 0);
  ASSERT_EQ(getsockname(listener, reinterpret_cast<sockaddr*>(&address), &size), 0);
  ASSERT_EQ(listen(listener, 8), 0);
  setenv("no_proxy", "*", 1);
  const std::string host = fmt::format("127.0.0.1:{}", ntohs(address.sin_port));
  const LinkRules rules({host}, "");
  LinkReader reader(rules,
                    {.file_bytes = 1, .link_time = milliseconds(100), .request_time = milliseconds(150)});
  const auto read = [&] { return result_or_error([&] { return reader.file_of("http://" + host); }); };
  const Stopwatch watch;
  EXPECT_THAT(read(), HasSubstr("did not send it within 0.1 seconds"));
  for (int i = 0; i < 200; ++i) EXPECT_THAT(read(), HasSubstr("took over 0.15 seconds in all"));
  EXPECT_LT(watch.seconds(), 10);
  close(listener);
}

}  // namespace
}  // namespace forerun
