#include "io/hub_names.h"

#include <algorithm>
#include <cctype>

namespace forerun {
namespace {

bool is_plain_name(std::string_view text, std::size_t max_size) {
  const auto plain = [](unsigned char c) {
    return (c < 128 && std::isalnum(c)) || c == '_' || c == '-' || c == '.';
  };
  return !text.empty() && text.size() <= max_size && text.front() != '.' && std::ranges::all_of(text, plain);
}

bool is_lower_hex(std::string_view text) {
  return text.find_first_not_of("0123456789abcdef") == std::string_view::npos;
}

// "--" is forbidden because the cache joins the owner and the name with it.
bool is_repo_part(std::string_view text) {
  return is_plain_name(text, 96) && text.find("--") == std::string_view::npos;
}

}  // namespace

// Like a Git ref, the path may hold slashes (refs/pr/1), but no component is empty or starts with a dot.
bool is_inner_path(std::string_view text) {
  const std::string parts = '/' + std::string(text) + '/';
  return parts.find("//") == std::string::npos && parts.find("/.") == std::string::npos &&
         std::ranges::none_of(text, [](unsigned char c) { return c <= ' '; });
}

std::optional<HubId> parse_hub_id(std::string_view text) {
  if (const std::size_t colon = text.find(':'); colon != std::string_view::npos) {
    const std::string_view quant = text.substr(colon + 1, text.find('@', colon) - colon - 1);
    if (!is_inner_path(quant) || text.rfind(':') != colon) return std::nullopt;
    std::optional<HubId> id = parse_hub_id(std::string(text).erase(colon, quant.size() + 1));
    if (id) id->quant = quant;
    return id;
  }
  const std::size_t at = text.find('@');
  const std::string_view repo = text.substr(0, at);
  const std::string_view revision = at == std::string_view::npos ? "main" : text.substr(at + 1);
  const std::size_t slash = repo.find('/');
  if (slash == std::string_view::npos || !is_repo_part(repo.substr(0, slash)) ||
      !is_repo_part(repo.substr(slash + 1)) || !is_inner_path(revision)) {
    return std::nullopt;
  }
  return HubId{std::string(repo), std::string(revision)};
}

bool is_sha1(std::string_view text) { return text.size() == 40 && is_lower_hex(text); }

bool is_sha256(std::string_view text) { return text.size() == 64 && is_lower_hex(text); }

bool is_etag(std::string_view text) { return is_plain_name(text, 200); }

}  // namespace forerun
