#include "io/hub_settings.h"

#include <pwd.h>
#include <unistd.h>

#include <algorithm>
#include <cctype>
#include <charconv>
#include <cmath>
#include <cstdlib>
#include <fstream>

#include "base/ascii.h"
#include "base/fail.h"

namespace forerun {
namespace {

constexpr std::chrono::seconds kDefaultTimeout{10};  // as in huggingface_hub
constexpr double kMaxTimeoutSeconds = 8 * 3600;  // libcurl refuses timeouts that overflow its narrower fields

std::string variable(const std::string& name, const std::string& otherwise = "") {
  const char* value = std::getenv(name.c_str());
  return value != nullptr && *value != '\0' ? value : otherwise;
}

bool flag(const char* name) {
  const std::string value = in_lower_case(variable(name));
  return value == "1" || value == "on" || value == "yes" || value == "true";
}

std::chrono::seconds timeout(const char* name) {
  const std::string text = variable(name);
  if (text.empty()) return kDefaultTimeout;
  double seconds = 0;
  const char* end = text.data() + text.size();
  if (std::from_chars(text.data(), end, seconds).ptr != end || !(seconds > 0)) {
    fail("{} is \"{}\"; set it to a positive number of seconds", name, text);
  }
  return std::chrono::seconds(std::lround(std::ceil(std::min(seconds, kMaxTimeoutSeconds))));
}

std::string home_folder() {
  if (std::string home = variable("HOME"); !home.empty()) return home;
  const passwd* user = getpwuid(getuid());
  if (user == nullptr) fail("this user has no home folder; set HF_HOME to a folder for downloaded models");
  return user->pw_dir;
}

// Expands ~, $NAME and ${NAME}, as huggingface_hub does: systemd units and env files pass them on unexpanded.
std::string expand(std::string path) {
  if (path == "~" || path.starts_with("~/")) path.replace(0, 1, home_folder());
  for (std::size_t start = 0; (start = path.find('$', start)) != std::string::npos;) {
    const bool braced = path[start + 1] == '{';
    const std::size_t name = start + (braced ? 2 : 1);
    std::size_t end = name;
    while (std::isalnum(static_cast<unsigned char>(path[end])) || path[end] == '_') ++end;
    const std::size_t length = end - start + (braced && path[end] == '}' ? 1 : 0);
    const std::string value = variable(path.substr(name, end - name), path.substr(start, length));
    path.replace(start, length, value);
    start += value.size();
  }
  return path;
}

std::string read_token(const std::string& home) {
  if (flag("HF_HUB_DISABLE_IMPLICIT_TOKEN")) return "";
  std::string token = variable("HF_TOKEN", variable("HUGGING_FACE_HUB_TOKEN"));
  if (token.empty()) std::ifstream(expand(variable("HF_TOKEN_PATH", home + "/token"))) >> token;
  std::erase_if(token, [](unsigned char c) { return std::isspace(c) != 0; });
  return token;
}

}  // namespace

HubSettings read_hub_settings() {
  const std::string home = variable("HF_HOME", variable("XDG_CACHE_HOME", "~/.cache") + "/huggingface");
  std::string endpoint = variable("HF_ENDPOINT", "https://huggingface.co");
  endpoint.erase(endpoint.find_last_not_of('/') + 1);
  if (!endpoint.starts_with("https://") && !endpoint.starts_with("http://")) {
    fail("HF_ENDPOINT is \"{}\"; it must start with https:// or http://", endpoint);
  }
  return {.cache = expand(variable("HF_HUB_CACHE", variable("HUGGINGFACE_HUB_CACHE", home + "/hub"))),
          .endpoint = endpoint,
          .token = read_token(home),
          .offline = flag("HF_HUB_OFFLINE") || flag("TRANSFORMERS_OFFLINE"),
          .lookup_timeout = timeout("HF_HUB_ETAG_TIMEOUT"),
          .download_timeout = timeout("HF_HUB_DOWNLOAD_TIMEOUT")};
}

}  // namespace forerun
