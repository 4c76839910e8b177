#include "server/api/logprobs.h"

#include <fmt/core.h>

#include <nlohmann/json.hpp>

#include "text/utf8.h"

namespace forerun::server {

std::string LogprobWriter::name_of(Token token) const {
  std::string bytes = engine.token_bytes(token);
  if (names_by_id || bytes.empty()) return fmt::format("token_id:{}", token);
  if (is_valid_utf8(bytes)) return bytes;
  std::string name = "bytes:";
  for (const unsigned char byte : bytes) name += fmt::format("\\x{:02x}", byte);
  return name;
}

Json LogprobWriter::entries(std::span<const ScoredToken> tokens) const {
  const auto entry = [&](Token token, float logprob) {
    const std::string bytes = engine.token_bytes(token);
    return Json{{"token", name_of(token)},
                {"logprob", logprob},
                {"bytes", std::vector<unsigned char>(bytes.begin(), bytes.end())}};
  };
  Json list = Json::array();
  for (const ScoredToken& scored : tokens) {
    list.push_back(entry(scored.token, scored.logprob));
    Json& top = list.back()["top_logprobs"] = Json::array();
    for (const auto& [token, logprob] : scored.alternatives) top.push_back(entry(token, logprob));
  }
  return list;
}

Json LogprobWriter::table(const ScoredToken& scored) const {
  Json names = Json::object();
  for (const auto& [token, logprob] : scored.alternatives) names.emplace(name_of(token), logprob);
  names.emplace(name_of(scored.token), scored.logprob);
  return names;
}

}  // namespace forerun::server
