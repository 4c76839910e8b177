#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "io/hub_names.h"

struct evp_md_ctx_st;

namespace forerun {

// Hashes a file as it arrives, to compare it with the hub's digest: the SHA-256 of a file in LFS or Xet
// storage, or else the SHA-1 that git gives its blob.
class DigestCheck {
 public:
  explicit DigestCheck(const HubFile& file);

  void add(std::string_view piece);
  // Call once, after the last piece. A file without a digest passes.
  bool passes();

 private:
  using Hash = std::unique_ptr<evp_md_ctx_st, void (*)(evp_md_ctx_st*)>;

  std::string expected_;
  std::vector<Hash> hashes_;  // the possible kinds of digest; one must match
};

}  // namespace forerun
