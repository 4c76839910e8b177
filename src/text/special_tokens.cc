#include "text/special_tokens.h"

#include <nlohmann/json.hpp>

namespace forerun {
namespace {

using Tokens = std::map<std::string, std::string>;

// A token is a string or an AddedToken object. Switches such as add_bos_token are neither.
void set_token(const std::string& name, const Json& value, Tokens& tokens) {
  const Json& content = value.contains("content") ? value["content"] : value;
  if (content.is_string()) tokens[name] = content.get<std::string>();
  if (content.is_null()) tokens.erase(name);
}

void merge(const Json& file, Tokens& tokens) {
  for (const auto& [name, value] : file.items()) {
    if (name.ends_with("_token")) set_token(name, value, tokens);
    if (name == "extra_special_tokens" && value.is_object()) {
      for (const auto& extra : value.items()) set_token(extra.key(), extra.value(), tokens);
    }
  }
}

Json read_if_present(const ModelFiles& files, const char* name) {
  return files.has(name) ? files.json(name) : Json::object();
}

}  // namespace

Tokens read_special_tokens(const ModelFiles& files) {
  Tokens tokens;
  const Json config = read_if_present(files, "tokenizer_config.json");
  merge(config, tokens);
  // As in transformers, special_tokens_map.json wins, but is ignored if the config lists the added tokens.
  if (!config.contains("added_tokens_decoder")) {
    merge(read_if_present(files, "special_tokens_map.json"), tokens);
  }
  return tokens;
}

}  // namespace forerun
