// Answers each line of JSON on stdin with one on stdout:
//   {"load": path}                    the tokenizer's size; the later lines use this tokenizer
//   {"encode": text, "special": bool} the ids
//   {"decode": ids, "continues": bool} the string from each push, then the one from the flush
//   {"find": token}                   the id, or null
// A refusal is answered with {"error": message}.
#include <iostream>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>

#include "base/fail.h"
#include "text/detokenizer.h"
#include "text/tokenizer.h"

namespace forerun {
namespace {

using nlohmann::json;

json answer(const json& request, std::optional<Tokenizer>& tokenizer) {
  if (request.contains("load")) {
    const std::filesystem::path path = request.at("load").get<std::string>();
    tokenizer = path.extension() == ".gguf" || is_directory(path) ? Tokenizer::load(path) : Tokenizer(path);
    return tokenizer ? tokenizer->size() : 0;
  }
  if (!tokenizer) fail("no tokenizer is loaded");
  if (request.contains("encode")) {
    return tokenizer->encode(request.at("encode").get<std::string>(), request.at("special").get<bool>());
  }
  if (request.contains("find")) {
    const std::optional<Token> id = tokenizer->find(request.at("find").get<std::string>());
    return id ? json(*id) : json();
  }
  Detokenizer detokenizer(*tokenizer, request.at("continues").get<bool>());
  json strings = json::array();
  for (const json& id : request.at("decode")) strings.push_back(detokenizer.push(id.get<Token>()));
  strings.push_back(detokenizer.flush());
  return strings;
}

}  // namespace
}  // namespace forerun

// dump() throws on invalid UTF-8, which ends the probe and so fails the test.
int main() try {
  std::ios::sync_with_stdio(false);
  std::optional<forerun::Tokenizer> tokenizer;
  for (std::string line; std::getline(std::cin, line);) {
    nlohmann::json reply;
    try {
      reply = forerun::answer(nlohmann::json::parse(line), tokenizer);
    } catch (const forerun::Error& error) {
      reply["error"] = error.what();
    }
    std::cout << reply.dump() << '\n';
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
