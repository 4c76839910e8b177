#include "io/link_rules.h"

#include <curl/curl.h>
#include <fcntl.h>

#include <algorithm>
#include <memory>
#include <nlohmann/json.hpp>

#include "base/fail.h"
#include "io/descriptor.h"
#include "io/fields.h"
#include "io/http.h"

namespace forerun {
namespace {

constexpr std::size_t kLongestLink = 16
                                     << 10;  // signed URLs of object stores have up to a few thousand bytes

// A URL as libcurl parses it, so that the host that is checked is the host that libcurl connects to.
class ParsedUrl {
 public:
  // Like a browser, it escapes spaces and non-ASCII bytes first.
  explicit ParsedUrl(std::string_view text) : url_(curl_url(), curl_url_cleanup) {
    if (!url_) throw std::bad_alloc();
    is_valid_ = text.size() <= kLongestLink &&
                curl_url_set(url_.get(), CURLUPART_URL, url_escape(text, ":/?#[]@!$&'()*+,;=%").c_str(), 0) ==
                    CURLUE_OK;
  }

  // Nullopt if the URL lacks the part, or is malformed.
  std::optional<std::string> part(CURLUPart which, unsigned flags = 0) const {
    char* text = nullptr;
    if (!is_valid_ || curl_url_get(url_.get(), which, &text, flags) != CURLUE_OK) return std::nullopt;
    const std::unique_ptr<char, decltype(&curl_free)> owner(text, curl_free);
    return text;
  }

  std::string host() const { return in_lower_case(part(CURLUPART_HOST).value_or("")); }

  // The host, with its port if part() gives one for `flags`.
  std::string host_and_port(unsigned flags) const {
    const std::optional<std::string> port = part(CURLUPART_PORT, flags);
    return port ? host() + ':' + *port : host();
  }

 private:
  std::unique_ptr<CURLU, decltype(&curl_url_cleanup)> url_;
  bool is_valid_;
};

[[noreturn]] void refuse_malformed_link() {
  fail("its link is not a valid URL of at most {} bytes; correct it, or send a data URL", kLongestLink);
}

// `path` is normal. `folder` may end in a slash.
bool lies_inside(const fs::path& path, const fs::path& folder) {
  return path.native().starts_with((folder / "").native());
}

// Linux's name for an open file. It stays with that file, whatever happens to the path that opened it.
fs::path proc_path_of(const Descriptor& file) { return fmt::format("/proc/self/fd/{}", file.number()); }

// O_PATH resolves the path without opening the file, so a FIFO does not block and a device is not touched.
std::optional<Descriptor> find_regular_file(const fs::path& path, const fs::path& real_folder) {
  try {
    Descriptor found(path, O_PATH);
    std::error_code error;
    if (lies_inside(fs::read_symlink(proc_path_of(found), error), real_folder) &&
        fs::is_regular_file(proc_path_of(found), error))
      return found;
    return std::nullopt;
  } catch (const Error&) {
    return std::nullopt;
  }
}

}  // namespace

LinkRules::LinkRules(const std::vector<std::string>& hosts, const std::string& folder) {
  for (const std::string& host : hosts) {
    const ParsedUrl url("http://" + host);
    if (url.host().empty() || host.find_first_of("/?#@*%, ") != std::string::npos)
      fail("--allowed-media-domains has {}, but takes exact hosts, such as example.com or example.com:8080",
           quote(host));
    hosts_.insert(url.host_and_port(0));
  }
  if (folder.empty()) return;
  std::error_code error;
  real_folder_ = fs::canonical(folder, error);
  if (error || !fs::is_directory(real_folder_, error))
    fail("--allowed-local-media-path is {}, but must be a folder that exists", folder);
  folder_ = fs::absolute(folder).lexically_normal();
}

LinkRules::WebAddress LinkRules::check_web_link(std::string_view link) const {
  const ParsedUrl url(link);
  const std::optional<std::string> whole = url.part(CURLUPART_URL);
  if (!is_web_link(link) || !whole || url.part(CURLUPART_ZONEID)) refuse_malformed_link();
  if (url.part(CURLUPART_USER) || url.part(CURLUPART_PASSWORD))
    fail("its link has a user name or a password, which Forerun does not send; leave them out");
  const std::string name = url.host_and_port(CURLU_NO_DEFAULT_PORT);
  if (!hosts_.contains(name) && !hosts_.contains(url.host_and_port(CURLU_DEFAULT_PORT)))
    fail("Forerun does not fetch from {}; send a data URL, or add that host to --allowed-media-domains",
         quote(name));
  return {*whole, url.host()};
}

LinkRules::WebAddress LinkRules::check_redirect(const WebAddress& from, std::string_view target) const {
  if (!is_web_link(target) || ParsedUrl(target).host() != from.host)
    fail("its link redirects away from {}, and Forerun does not follow; link to the file itself",
         quote(from.host));
  return check_web_link(target);
}

std::optional<std::string> LinkRules::read_file_link(std::string_view link, std::size_t most_bytes) const {
  if (folder_.empty())
    fail(
        "Forerun does not fetch local files; send a data URL, or name their folder with "
        "--allowed-local-media-path");
  const ParsedUrl url(link);
  const std::optional<std::string> decoded = url.part(CURLUPART_PATH, CURLU_URLDECODE);  // refuses a NUL
  if (url.part(CURLUPART_SCHEME) != "file" || !decoded) refuse_malformed_link();
  // A path that is spelled outside the folder is never looked up.
  const fs::path path = fs::path(*decoded).lexically_normal();
  const std::optional<Descriptor> found = lies_inside(path, folder_) || lies_inside(path, real_folder_)
                                              ? find_regular_file(path, real_folder_)
                                              : std::nullopt;
  if (!found)
    fail("its link names no regular file inside --allowed-local-media-path; correct it, or send a data URL");
  try {
    const Descriptor file(proc_path_of(*found), O_RDONLY);
    const std::size_t size = file.size();
    return size <= most_bytes ? std::optional(file.read_string(0, size)) : std::nullopt;
  } catch (const Error&) {
    fail("its file cannot be read; check its permissions, and that nothing is writing it");
  }
}

}  // namespace forerun
