#include "base/notices.h"

#include <algorithm>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <unordered_set>
#include <utility>

#include "base/stopwatch.h"

namespace forerun {
namespace {

std::string shortened_notice(const std::string& notice) {
  constexpr std::size_t kLongest = 1000;
  if (notice.size() <= kLongest) return notice;
  std::size_t end = kLongest;
  while (end > 0 && (notice[end] & 0xC0) == 0x80) --end;  // do not cut inside a UTF-8 character
  return notice.substr(0, end) + "...";
}

std::string kind_of_notice(const std::string& notice) {
  int spaces = 0;
  const auto end = std::ranges::find_if(notice, [&](char letter) {
    return letter == '"' || (letter >= '0' && letter <= '9') || (letter == ' ' && ++spaces == 3);
  });
  return {notice.begin(), end};
}

// Drops repeats, and keeps a token bucket for each kind of notice.
class NoticeFilter {
 public:
  // Returns the text to pass on, if any. A rate-limited notice is not remembered, so it may pass later.
  std::optional<std::string> admit(const std::string& notice, double now) {
    const std::size_t hash = std::hash<std::string>()(notice);
    if (seen_.contains(hash)) return std::nullopt;
    double& full_at = bucket_of(kind_of_notice(notice), now);
    const auto is_empty = [&] { return full_at - now > kBurst - 1; };
    if (is_empty()) return std::nullopt;
    full_at = std::max(full_at, now) + 1;
    if (seen_.size() == kMostRemembered) seen_.clear();
    seen_.insert(hash);
    return is_empty() ? notice + " (notices like this are now limited to one a second)" : notice;
  }

 private:
  static constexpr int kBurst = 128;  // a bucket's size; it gains one notice a second
  static constexpr std::size_t kMostKinds = 64;
  static constexpr std::size_t kMostRemembered = 4096;

  double& bucket_of(const std::string& kind, double now) {
    std::erase_if(full_at_, [&](const auto& bucket) { return bucket.second <= now; });
    const bool has_own = full_at_.contains(kind) || full_at_.size() < kMostKinds;
    return full_at_.try_emplace(has_own ? kind : "", now).first->second;
  }

  std::unordered_set<std::size_t> seen_;
  std::map<std::string, double> full_at_;  // by kind: the time at which its bucket is full again
};

}  // namespace

Notify each_once(Notify notify, std::function<double()> clock) {
  if (!clock) clock = [watch = Stopwatch()] { return watch.seconds(); };
  return [notify = std::move(notify), clock = std::move(clock), mutex = std::make_shared<std::mutex>(),
          filter = std::make_shared<NoticeFilter>()](const std::string& notice) {
    const std::scoped_lock lock(*mutex);
    if (const auto text = filter->admit(shortened_notice(notice), clock())) notify(printable(*text));
  };
}

std::string printable(std::string_view text) {
  constexpr std::string_view kDigits = "0123456789abcdef";
  std::string shown;
  while (!text.empty()) {
    // Besides ASCII controls, escape the C1 controls and Unicode's line and paragraph separators.
    const auto first = static_cast<unsigned char>(text[0]);
    const bool is_c1 = first == 0xC2 && text.size() > 1 && (text[1] & 0xE0) == 0x80;
    const bool is_separator = text.starts_with("\u2028") || text.starts_with("\u2029");
    const std::size_t length = is_separator ? 3 : is_c1 ? 2 : 1;
    if (length == 1 && first >= ' ' && first != 0x7F) {
      shown += text[0];
    } else {
      for (const unsigned char byte : text.substr(0, length))
        shown += {'\\', 'x', kDigits[byte >> 4], kDigits[byte & 15]};
    }
    text.remove_prefix(length);
  }
  return shown;
}

}  // namespace forerun
