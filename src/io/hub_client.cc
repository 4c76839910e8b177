#include "io/hub_client.h"

#include <algorithm>
#include <charconv>
#include <nlohmann/json.hpp>
#include <thread>
#include <utility>

#include "base/ascii.h"
#include "base/fail.h"
#include "io/fields.h"

namespace forerun {
namespace {

using std::chrono::milliseconds;
using std::chrono::seconds;

constexpr int kMaxRedirects = 10;
constexpr int kMaxTries = 4;                // consecutive tries that receive no new byte
constexpr int kMaxTriesWithRetryAfter = 8;  // the same, if the hub says how long to wait
constexpr milliseconds kFirstPause{250};    // doubles with each failed try
constexpr milliseconds kLongestPause{1000};
constexpr seconds kBriefTimeout{2};  // enough for a TLS handshake and a reply from another continent
constexpr seconds kBriefTotal{3};    // for all kBrief requests; only the first has to connect
constexpr seconds kUpdateTimeout{4};
constexpr seconds kLongestWait{300};  // the window of the hub's rate limits
constexpr seconds kLongestUpdateWait{10};

bool is_success(const HttpReply& reply) { return reply.failure.empty() && reply.status / 100 == 2; }

bool is_transient(const HttpReply& reply) {
  return !reply.failure.empty() || reply.status == 408 || reply.status == 429 || reply.status >= 500;
}

// The wait from Retry-After, or from the hub's own header, such as `RateLimit: "resolvers";r=0;t=55`.
std::optional<seconds> wait_asked_by(const HttpReply& reply) {
  if (const std::optional<seconds> wait = reply.retry_after()) return wait;
  const std::string limit = reply.header("ratelimit");
  const std::size_t start = limit.find("t=", limit.find(';'));
  if (reply.status != 429 || start == std::string::npos) return std::nullopt;
  unsigned count = 0;
  std::from_chars(limit.data() + start + 2, limit.data() + limit.size(), count);
  return seconds(count);
}

// The hub redirects LFS files to storage. The redirect has their ETag and size; storage may refuse a HEAD.
bool describes_large_file(const HttpReply& reply) {
  return reply.status / 100 == 3 && reply.headers.contains("x-linked-etag") &&
         reply.headers.contains("x-linked-size");
}

// The file offset at which the reply's body starts. Nullopt if it is something else, such as a login page.
std::optional<std::uint64_t> start_of_body(const HttpReply& reply, std::uint64_t asked, std::uint64_t size) {
  if (reply.status == 206) {
    const std::string range = reply.header("content-range");
    const bool fits =
        range.starts_with(fmt::format("bytes {}-", asked)) && range.ends_with(fmt::format("/{}", size));
    return fits ? std::optional(asked) : std::nullopt;
  }
  const std::string length = reply.header("content-length");
  return length.empty() || length == std::to_string(size) ? std::optional<std::uint64_t>(0) : std::nullopt;
}

}  // namespace

HubClient::HubClient(HubSettings settings, Notify notify)
    : settings_(std::move(settings)), notify_(std::move(notify)), brief_time_left_(kBriefTotal) {}

std::optional<HubFile> HubClient::look_up(const HubId& id, const std::string& revision,
                                          const std::string& name, RetryPolicy policy) {
  for (int tries = 1;; ++tries) {
    const HttpReply reply = ask({.url = url_of(id, revision, name)}, policy);
    if (is_success(reply) || describes_large_file(reply)) return describe(reply, revision, name);
    const std::string code = reply.header("x-error-code");  // mirrors send none
    if (reply.status == 404 && (code.empty() || code == "EntryNotFound")) return std::nullopt;
    if (!prepare_retry(reply, tries, policy)) refuse(id, reply, name);
  }
}

HubClient::Listing HubClient::list(const HubId& id, const std::string& revision, RetryPolicy policy) {
  constexpr std::size_t kLongestListing = 1 << 26;
  const std::string url =
      fmt::format("{}/api/models/{}/revision/{}", settings_.endpoint, id.repo, url_escape(revision));
  std::string body;
  const auto keep = [&](const HttpReply&, std::string_view piece) {
    if (body.append(piece).size() > kLongestListing)
      fail("{} does not end; check your proxy and HF_ENDPOINT", url);
  };
  for (int tries = 1;; ++tries, body.clear()) {
    const HttpReply reply = ask({.url = url, .sink = keep}, policy);
    if (is_success(reply)) break;
    if (!prepare_retry(reply, tries, policy)) refuse(id, reply, "the list of files");
  }
  const Json json = try_parse_json(body);
  const Fields fields(json, url + ": ");
  Listing listing{fields.text("sha").value_or("")};
  if (!is_commit(listing.commit) || (is_commit(revision) && listing.commit != revision))
    fail("{} is not the hub's list of files; check your proxy and HF_ENDPOINT", url);
  for (const Fields& file : fields.objects("siblings")) {
    if (std::string name = file.required_text("rfilename"); is_inner_path(name))
      listing.files.push_back(std::move(name));
  }
  return listing;
}

void HubClient::read(const HubId& id, const HubFile& file, ByteRange range, RetryPolicy policy,
                     const std::function<void(std::string_view piece)>& take) {
  struct RangeIsRead {};  // ends the transfer from a server that ignores Range
  std::uint64_t next = range.begin;
  for (int tries = 0; next < range.end;) {
    const std::uint64_t asked = next;
    std::optional<std::uint64_t> position;
    // Each try starts at the hub, because the address in its redirect expires.
    HttpRequest request{.url = url_of(id, file.commit, file.name), .timeout = settings_.download_timeout};
    if (range.end < file.size) {
      request.headers.push_back(fmt::format("Range: bytes={}-{}", asked, range.end - 1));
    } else if (asked > 0) {
      request.headers.push_back(fmt::format("Range: bytes={}-", asked));
    }
    request.sink = [&](const HttpReply& reply, std::string_view piece) {
      if (!position) position = start_of_body(reply, asked, file.size);
      if (!position || piece.size() > file.size - *position) {
        fail("{} announced {} bytes for {} and sent something else; check your proxy and HF_ENDPOINT",
             settings_.endpoint, file.size, file.name);
      }
      const std::uint64_t start = std::exchange(*position, *position + piece.size());
      if (const std::uint64_t end = std::min(*position, range.end); end > next) {
        take(piece.substr(next - start, end - next));
        next = end;
      }
      if (*position > range.end) throw RangeIsRead();
    };
    wait_for_retry_after(policy);
    HttpReply reply;
    try {
      reply = follow(request);
    } catch (const RangeIsRead&) {
      return;
    }
    if (next == range.end) return;
    if (is_success(reply)) reply.failure = fmt::format("it ends after {} of {} bytes", next, file.size);
    tries = next > asked ? 0 : tries + 1;
    if (!prepare_retry(reply, tries, policy)) refuse(id, reply, file.name);
  }
}

std::string HubClient::url_of(const HubId& id, const std::string& revision, const std::string& name) const {
  return fmt::format("{}/{}/resolve/{}/{}", settings_.endpoint, id.repo, url_escape(revision),
                     url_escape(name, "/"));
}

// Sends one metadata request, without retrying.
HttpReply HubClient::ask(HttpRequest request, RetryPolicy policy) {
  request.timeout = settings_.lookup_timeout;
  if (policy == RetryPolicy::kBrief) return ask_briefly(std::move(request));
  if (policy == RetryPolicy::kUpdate) request.timeout = std::min(settings_.lookup_timeout, kUpdateTimeout);
  wait_for_retry_after(policy);
  HttpReply reply = follow(std::move(request));
  if (reply.timed_out) outage_ = reply.failure;
  return reply;
}

HttpReply HubClient::ask_briefly(HttpRequest request) {
  const Clock::time_point start = Clock::now();
  if (outage_.empty() && start < not_before_) outage_ = "it asks for a pause";
  if (outage_.empty() && brief_time_left_ <= Clock::duration::zero()) outage_ = "it is slow";
  if (outage_.empty()) {
    request.timeout = std::min<milliseconds>(
        {request.timeout, kBriefTimeout, std::chrono::ceil<milliseconds>(brief_time_left_)});
    HttpReply reply = follow(std::move(request));
    brief_time_left_ -= Clock::now() - start;
    if (!is_transient(reply)) return reply;
    not_before_ = Clock::now() + wait_asked_by(reply).value_or(seconds(0));
    outage_ = reply.failure.empty() ? fmt::format("HTTP {}", reply.status) : reply.failure;
  }
  fail("{} is not available ({})", settings_.endpoint, outage_);
}

void HubClient::wait_for_retry_after(RetryPolicy policy) {
  const seconds wait = std::chrono::ceil<seconds>(not_before_ - Clock::now());
  if (wait <= seconds(0)) return;
  const seconds longest = policy == RetryPolicy::kFull ? kLongestWait : kLongestUpdateWait;
  if (wait > longest) {
    fail("{} asks for a pause of {} s, and the longest that Forerun takes is {} s; try again after it{}",
         settings_.endpoint, wait.count(), longest.count(),
         settings_.token.empty() ? ", or set HF_TOKEN for a higher rate limit" : "");
  }
  notify_(fmt::format("waiting {} s, as {} asks", wait.count(), settings_.endpoint));
  std::this_thread::sleep_until(not_before_);
}

// Backs off before a retry, or returns false to give up. `tries` counts consecutive tries without progress.
bool HubClient::prepare_retry(const HttpReply& reply, int tries, RetryPolicy policy) {
  if (!is_transient(reply)) return false;
  if (tries == 0) return true;
  const std::optional<seconds> wait = wait_asked_by(reply);
  if (wait) not_before_ = Clock::now() + *wait;
  if (tries >= (wait ? kMaxTriesWithRetryAfter : kMaxTries) ||
      (reply.timed_out && policy != RetryPolicy::kFull))
    return false;
  if (wait.value_or(seconds(0)) == seconds(0))
    std::this_thread::sleep_for(std::min(kFirstPause * (1 << (tries - 1)), kLongestPause));
  return true;
}

// Follows redirects, and copies their file metadata into the final reply. A HEAD's timeout covers all hops.
HttpReply HubClient::follow(HttpRequest request) {
  const std::string& endpoint = settings_.endpoint;
  const std::string origin = endpoint.substr(0, endpoint.find('/', endpoint.find("//") + 2)) + '/';
  request.headers.emplace_back("Accept-Encoding: identity");
  std::map<std::string, std::string> metadata;
  const Clock::time_point deadline = Clock::now() + request.timeout;
  for (int hops = 0; hops <= kMaxRedirects; ++hops) {
    HttpRequest hop = request;
    if (!hop.sink)
      hop.timeout = std::max(std::chrono::ceil<milliseconds>(deadline - Clock::now()), milliseconds(1));
    if (!settings_.token.empty() && hop.url.starts_with(origin)) {
      hop.headers.push_back("Authorization: Bearer " + settings_.token);
    }
    HttpReply reply = http_.send(hop);
    for (const char* name : {"x-repo-commit", "x-linked-etag", "x-linked-size", "x-xet-hash"}) {
      if (reply.headers.contains(name)) metadata.emplace(name, reply.headers[name]);
      if (metadata.contains(name)) reply.headers[name] = metadata[name];
    }
    if (reply.redirect.empty() || (!request.sink && describes_large_file(reply))) return reply;
    request.url = reply.redirect;
  }
  fail("{} redirects more than {} times; check your proxy and HF_ENDPOINT", endpoint, kMaxRedirects);
}

HubFile HubClient::describe(const HttpReply& reply, const std::string& revision,
                            const std::string& name) const {
  const auto reject = [&](const char* what, const std::string& value) {
    fail("{} gives {} the {} \"{}\", which the Hugging Face hub would not; check your proxy and HF_ENDPOINT",
         settings_.endpoint, name, what, value);
  };
  const auto either = [&](const char* first, const char* second) {
    return reply.header(reply.headers.contains(first) ? first : second);
  };
  HubFile file{
      .name = name, .commit = reply.header("x-repo-commit"), .etag = either("x-linked-etag", "etag")};
  if (!is_commit(file.commit) || (is_commit(revision) && file.commit != revision)) {
    reject("commit", file.commit);
  }
  if (file.etag.starts_with("W/")) file.etag.erase(0, 2);
  std::erase(file.etag, '"');
  if (!is_etag(file.etag)) reject("etag", file.etag);
  // Xet storage's own ETag looks like a SHA-256 but is a hash of chunks. A proxy may pass on only that one.
  const std::string hex = in_lower_case(file.etag);
  if ((is_sha256(hex) || is_sha1(hex)) &&
      (reply.headers.contains("x-linked-etag") || hex != reply.header("x-xet-hash")))
    file.digest = hex;
  const std::string size = either("x-linked-size", "content-length");
  const auto [end, error] = std::from_chars(size.data(), size.data() + size.size(), file.size);
  if (error != std::errc() || end != size.data() + size.size()) reject("size", size);
  return file;
}

void HubClient::refuse(const HubId& id, const HttpReply& reply, const std::string& name) const {
  const std::string& hub = settings_.endpoint;
  if (!reply.failure.empty()) {
    fail(
        "cannot fetch {} of {} from {}: {}; check the network, your proxy and HF_ENDPOINT, then try again "
        "(downloads resume)",
        name, id.repo, hub, reply.failure);
  }
  const std::string code = reply.header("x-error-code");
  const std::string message = reply.header("x-error-message");
  const std::string answer = fmt::format("HTTP {}{}{}", reply.status, message.empty() ? "" : ": ", message);
  const char* log_in = settings_.token.empty() ? "set HF_TOKEN or run `hf auth login`"
                                               : "check that your token is valid and may read it";
  if (code == "GatedRepo") fail("{0} is gated; ask for access at {1}/{0}, and {2}", id.repo, hub, log_in);
  if (code == "RevisionNotFound") {
    fail("{0} has no revision {1}; choose one at {2}/{0}", id.repo, id.revision, hub);
  }
  if (reply.status == 403) {
    fail("access to {} of {} is denied ({}); {}, and see that no proxy blocks {} or its storage", name,
         id.repo, answer, log_in, hub);
  }
  if (code == "RepoNotFound" || reply.status == 401) {
    fail(
        "{} is neither a folder nor a model that {} shows you ({}); check the spelling, and if it is "
        "private, {}",
        id.repo, hub, answer, log_in);
  }
  fail("{} did not send {} of {} ({}); try again later", hub, name, id.repo, answer);
}

}  // namespace forerun
