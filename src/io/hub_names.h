#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace forerun {

// Hub ids and file names. They become parts of cache paths, so the checks here rule out path traversal.

struct HubId {
  std::string repo;      // owner/name
  std::string revision;  // a branch, a tag or a commit
  std::string quant;     // chooses a GGUF file; empty for safetensors
};

// One file of a repository, at one commit.
struct HubFile {
  std::string name;
  std::string commit;
  std::string etag;
  std::string digest;  // the ETag in lower case if it is a SHA-256 or SHA-1, and otherwise empty
  std::uint64_t size = 0;
};

// Parses owner/name, optionally followed by :quant, @revision, or both in either order.
std::optional<HubId> parse_hub_id(std::string_view text);

bool is_inner_path(std::string_view text);
bool is_sha1(std::string_view text);
bool is_sha256(std::string_view text);
inline bool is_commit(std::string_view text) { return is_sha1(text); }
bool is_etag(std::string_view text);

}  // namespace forerun
