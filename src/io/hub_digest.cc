#include "io/hub_digest.h"

#include <fmt/ranges.h>
#include <openssl/evp.h>

#include <algorithm>
#include <array>

#include "base/fail.h"

namespace forerun {
namespace {

void require_openssl(bool succeeded) {
  if (!succeeded) fail("OpenSSL cannot hash a download; see that its configuration allows SHA-1 and SHA-256");
}

}  // namespace

DigestCheck::DigestCheck(const HubFile& file) : expected_(file.digest) {
  const auto start = [&](const EVP_MD* algorithm) {
    const Hash& hash = hashes_.emplace_back(EVP_MD_CTX_new(), EVP_MD_CTX_free);
    require_openssl(hash && EVP_DigestInit_ex(hash.get(), algorithm, nullptr) == 1);
  };
  if (is_sha256(expected_)) {
    start(EVP_sha256());
  } else if (!expected_.empty()) {
    start(EVP_sha1());
    add(fmt::format("blob {}{}", file.size, '\0'));
    start(EVP_sha1());  // a mirror's etag of this length may be the SHA-1 of the content alone
  }
}

void DigestCheck::add(std::string_view piece) {
  for (const Hash& hash : hashes_)
    require_openssl(EVP_DigestUpdate(hash.get(), piece.data(), piece.size()) == 1);
}

bool DigestCheck::passes() {
  return hashes_.empty() || std::ranges::any_of(hashes_, [&](const Hash& hash) {
           std::array<unsigned char, EVP_MAX_MD_SIZE> bytes{};
           unsigned size = 0;
           require_openssl(EVP_DigestFinal_ex(hash.get(), bytes.data(), &size) == 1);
           return fmt::format("{:02x}", fmt::join(bytes.begin(), bytes.begin() + size, "")) == expected_;
         });
}

}  // namespace forerun
