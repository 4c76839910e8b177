#include "io/hub_client.h"

#include <algorithm>
#include <charconv>
#include <nlohmann/json.hpp>
#include <thread>
#include <utility>

#include "base/fail.h"
#include "io/fields.h"

namespace forerun {
namespace {

constexpr int kMaxRedirects = 10;
constexpr int kMaxTries = 4;                           // in a row that gain no byte
constexpr std::chrono::milliseconds kFirstPause{250};  // doubles with each such try
constexpr std::chrono::seconds kBriefTimeout{2};       // a TLS handshake and a reply from another continent

bool is_success(const HttpReply& reply) { return reply.failure.empty() && reply.status / 100 == 2; }

bool is_transient(const HttpReply& reply) {
  return !reply.failure.empty() || reply.status == 408 || reply.status == 429 || reply.status >= 500;
}

void pause_after(int tries) { std::this_thread::sleep_for(kFirstPause * (1 << (tries - 1))); }

// A large file is a redirect to storage. The redirect describes it, and storage may refuse a HEAD.
bool describes_large_file(const HttpReply& reply) {
  return reply.status / 100 == 3 && reply.headers.contains("x-linked-etag") &&
         reply.headers.contains("x-linked-size");
}

// Where in the file the body starts, unless it is not the rest of this file (a proxy's login page, say).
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

HubClient::HubClient(HubSettings settings, HubId id) : settings_(std::move(settings)), id_(std::move(id)) {}

std::optional<HubFile> HubClient::look_up(const std::string& revision, const std::string& name,
                                          Patience patience) {
  const bool brief = patience == Patience::kBrief;
  const auto timeout = brief ? std::min(kBriefTimeout, settings_.lookup_timeout) : settings_.lookup_timeout;
  for (int tries = 1;; ++tries) {
    const HttpReply reply = follow({.url = url_of(revision, name), .timeout = timeout});
    if (is_success(reply) || describes_large_file(reply)) return describe(reply, revision, name);
    const std::string code = reply.header("x-error-code");  // mirrors send none
    if (reply.status == 404 && (code.empty() || code == "EntryNotFound")) return std::nullopt;
    if (brief || tries == kMaxTries || !is_transient(reply)) refuse(reply, name);
    pause_after(tries);
  }
}

HubClient::Listing HubClient::list(const std::string& revision) {
  constexpr std::size_t kLongestListing = 1 << 26;
  const std::string url =
      fmt::format("{}/api/models/{}/revision/{}", settings_.endpoint, id_.repo, url_escape(revision));
  std::string body;
  const auto keep = [&](const HttpReply&, std::string_view piece) {
    if (body.append(piece).size() > kLongestListing)
      fail("{} does not end; check your proxy and HF_ENDPOINT", url);
  };
  for (int tries = 1;; ++tries, body.clear()) {
    const HttpReply reply = follow({.url = url, .timeout = settings_.lookup_timeout, .sink = keep});
    if (is_success(reply)) break;
    if (tries == kMaxTries || !is_transient(reply)) refuse(reply, "the list of files");
    pause_after(tries);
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

void HubClient::download(const HubFile& file, const PartialBlob& blob,
                         const std::function<void(std::uint64_t)>& report) {
  std::uint64_t held = blob.size();
  report(held);
  for (int tries = 0; held < file.size;) {
    const std::uint64_t asked = held;
    std::optional<std::uint64_t> position;
    // Each try starts at the hub, because the address in its redirect expires.
    HttpRequest request{.url = url_of(file.commit, file.name), .timeout = settings_.download_timeout};
    if (asked > 0) request.headers.push_back(fmt::format("Range: bytes={}-", asked));
    request.sink = [&](const HttpReply& reply, std::string_view piece) {
      if (!position) position = start_of_body(reply, asked, file.size);
      if (!position || piece.size() > file.size - *position) {
        if (position) blob.discard();
        fail("{} announced {} bytes for {} and sent something else; check your proxy and HF_ENDPOINT",
             settings_.endpoint, file.size, file.name);
      }
      blob.write(*position, piece);
      *position += piece.size();
      held = std::max(held, *position);
      report(held);
    };
    HttpReply reply = follow(request);
    if (held == file.size) return;
    if (is_success(reply)) reply.failure = fmt::format("it ends after {} of {} bytes", held, file.size);
    tries = held > asked ? 0 : tries + 1;
    if (tries == kMaxTries || !is_transient(reply)) refuse(reply, file.name);
    if (tries > 0) pause_after(tries);
  }
}

std::string HubClient::url_of(const std::string& revision, const std::string& name) const {
  return fmt::format("{}/{}/resolve/{}/{}", settings_.endpoint, id_.repo, url_escape(revision),
                     url_escape(name, "/"));
}

// The last reply, with what the redirects before it said about the file.
HttpReply HubClient::follow(HttpRequest request) {
  const std::string& endpoint = settings_.endpoint;
  const std::string origin = endpoint.substr(0, endpoint.find('/', endpoint.find("//") + 2)) + '/';
  request.headers.emplace_back("Accept-Encoding: identity");
  std::map<std::string, std::string> said;
  for (int hops = 0; hops <= kMaxRedirects; ++hops) {
    HttpRequest hop = request;
    if (!settings_.token.empty() && hop.url.starts_with(origin)) {
      hop.headers.push_back("Authorization: Bearer " + settings_.token);
    }
    HttpReply reply = http_.send(hop);
    for (const char* name : {"x-repo-commit", "x-linked-etag", "x-linked-size"}) {
      if (reply.headers.contains(name)) said.emplace(name, reply.headers[name]);
      if (said.contains(name)) reply.headers[name] = said[name];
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
  const std::string size = either("x-linked-size", "content-length");
  const auto [end, error] = std::from_chars(size.data(), size.data() + size.size(), file.size);
  if (error != std::errc() || end != size.data() + size.size()) reject("size", size);
  return file;
}

void HubClient::refuse(const HttpReply& reply, const std::string& name) const {
  const std::string& hub = settings_.endpoint;
  if (!reply.failure.empty()) {
    fail(
        "cannot fetch {} of {} from {}: {}; check the network, your proxy and HF_ENDPOINT, then try again "
        "(downloads resume)",
        name, id_.repo, hub, reply.failure);
  }
  const std::string code = reply.header("x-error-code");
  const std::string message = reply.header("x-error-message");
  const std::string answer = fmt::format("HTTP {}{}{}", reply.status, message.empty() ? "" : ": ", message);
  const char* log_in = settings_.token.empty() ? "set HF_TOKEN or run `hf auth login`"
                                               : "check that your token is valid and may read it";
  if (code == "GatedRepo") fail("{0} is gated; ask for access at {1}/{0}, and {2}", id_.repo, hub, log_in);
  if (code == "RevisionNotFound") {
    fail("{0} has no revision {1}; choose one at {2}/{0}", id_.repo, id_.revision, hub);
  }
  if (reply.status == 403) {
    fail("access to {} of {} is denied ({}); {}, and see that no proxy blocks {} or its storage", name,
         id_.repo, answer, log_in, hub);
  }
  if (code == "RepoNotFound" || reply.status == 401) {
    fail(
        "{} is neither a folder nor a model that {} shows you ({}); check the spelling, and if it is "
        "private, {}",
        id_.repo, hub, answer, log_in);
  }
  fail("{} did not send {} of {} ({}); try again later", hub, name, id_.repo, answer);
}

}  // namespace forerun
