// Each line in is {"folder", "messages", "variables"}. Each line out is {"text"} or
// {"error"}.

#include <iostream>
#include <nlohmann/json.hpp>

#include "base/fail.h"
#include "text/chat_template.h"

namespace forerun {
namespace {

Json answer(const std::string& line) {
  try {
    const Json request = parse_json(line, "the request");
    const auto chat = ChatTemplate::load(ModelFiles(request.at("folder").get<std::string>()));
    if (!chat) fail("the folder has no chat template");
    return {{"text", chat->render(request.at("messages"), request.at("variables"))}};
  } catch (const Error& error) {
    return {{"error", error.what()}};
  }
}

}  // namespace
}  // namespace forerun

int main() try {
  for (std::string line; std::getline(std::cin, line);) std::cout << forerun::answer(line) << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
