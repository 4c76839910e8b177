#include "io/files.h"

#include <cerrno>
#include <cstring>
#include <fstream>
#include <nlohmann/json.hpp>
#include <sstream>

#include "base/fail.h"

namespace forerun {
namespace {

// Copying and printing a value recurse, so the stack bounds its depth.
constexpr int kMaxJsonDepth = 128;

}  // namespace

std::string read_file(const std::filesystem::path& path) {
  std::ifstream file(path, std::ios::binary);
  if (!file) fail("cannot read {}: {}", path.string(), std::strerror(errno));
  std::ostringstream content;
  content << file.rdbuf();
  return std::move(content).str();
}

Json parse_json(std::string_view text, std::string_view source) {
  const auto limit_depth = [&](int depth, Json::parse_event_t, Json&) {
    if (depth > kMaxJsonDepth) fail("{} nests deeper than {} levels", source, kMaxJsonDepth);
    return true;
  };
  try {
    return Json::parse(text, limit_depth);
  } catch (const Json::exception& error) {
    fail("{} is not valid JSON: {}", source, error.what());
  }
}

Json read_json(const std::filesystem::path& path) {
  Json value = parse_json(read_file(path), path.string());
  if (!value.is_object()) fail("{} holds {} where a JSON object belongs", path.string(), value.type_name());
  return value;
}

}  // namespace forerun
