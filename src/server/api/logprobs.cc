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

Json LogprobWriter::entry(const ScoredToken& scored) const {
  const auto describe = [&](Token token, float logprob) {
    const std::string bytes = engine.token_bytes(token);
    return Json{{"token", name_of(token)},
                {"logprob", logprob},
                {"bytes", std::vector<unsigned char>(bytes.begin(), bytes.end())}};
  };
  Json own = describe(scored.token, scored.logprob);
  Json& top = own["top_logprobs"] = Json::array();
  for (const auto& [token, logprob] : scored.alternatives) top.push_back(describe(token, logprob));
  return own;
}

Json LogprobWriter::table(const ScoredToken& scored) const {
  Json names = Json::object();
  for (const auto& [token, logprob] : scored.alternatives) names.emplace(name_of(token), logprob);
  names.emplace(name_of(scored.token), scored.logprob);
  return names;
}

void LazyLists::add(const char* key, std::size_t size, std::function<Json(std::size_t)> item_at) {
  lists_.push_back({key, size, std::move(item_at)});
}

bool LazyLists::write(std::string& text, std::size_t most_items) {
  for (; list_ < lists_.size(); ++list_, item_ = 0) {
    const List& list = lists_[list_];
    if (most_items == 0) return false;
    if (item_ == 0) text += fmt::format(R"({}"{}":[)", list_ == 0 ? '{' : ',', list.key);
    for (; item_ < list.size; ++item_, --most_items) {
      if (most_items == 0) return false;
      text.append(item_ > 0 ? "," : "").append(dump_json(list.item_at(item_)));
    }
    text += ']';
  }
  text += '}';
  return true;
}

}  // namespace forerun::server
