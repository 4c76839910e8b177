#include "io/files.h"

#include <nlohmann/json.hpp>

#include "base/fail.h"
#include "io/input.h"

namespace forerun {
namespace {

// Copying and printing a value recurse, so the stack bounds its depth.
constexpr int kMaxJsonDepth = 128;

}  // namespace

bool is_present(const std::filesystem::path& path) {
  std::error_code error;
  if (std::filesystem::exists(path, error)) return true;
  if (std::filesystem::is_symlink(path, error)) {
    fail("{} is a broken link to {}; fetch the file again, or copy the folder with cp -L", path.string(),
         std::filesystem::read_symlink(path).string());
  }
  return false;
}

std::string read_file(const std::filesystem::path& path) { return Input(path).read_all(); }

std::string describe_json_error(const std::exception& error) {
  std::string message = error.what();
  if (message.starts_with("[json.exception")) message.erase(0, message.find(' ') + 1);
  if (message.find("ill-formed UTF-8") != std::string::npos) message += "; files must be UTF-8";
  return message;
}

Json parse_json(std::string_view text, std::string_view source) {
  const auto limit_depth = [&](int depth, Json::parse_event_t, Json&) {
    if (depth > kMaxJsonDepth) fail("{} nests deeper than {} levels", source, kMaxJsonDepth);
    return true;
  };
  try {
    return Json::parse(text, limit_depth);
  } catch (const Json::exception& error) {
    std::string message = describe_json_error(error);
    // A text of one line is often a line of a file, whose number the caller gives.
    constexpr std::string_view kFirstLine = "parse error at line 1, ";
    if (message.starts_with(kFirstLine) && text.find('\n') == std::string_view::npos)
      message.replace(0, kFirstLine.size(), "parse error at ");
    fail("{} is not valid JSON: {}", source, message);
  }
}

Json read_json(const std::filesystem::path& path) {
  Json value = parse_json(read_file(path), path.string());
  if (!value.is_object()) fail("{} holds {} where a JSON object belongs", path.string(), value.type_name());
  return value;
}

}  // namespace forerun
