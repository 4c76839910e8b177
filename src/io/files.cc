#include "io/files.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <utility>
#include <vector>

#include "base/fail.h"
#include "io/input.h"
#include "io/json_scanner.h"
#include "io/request_json.h"

namespace forerun {
namespace {

void check_shape(std::string_view text, std::string_view source, JsonLimits limits) {
  JsonScanner scanner;
  std::vector<int> keys(limits.depth + 1);  // keys seen in the open object at each depth
  for (const char byte : text) {
    if (!scanner.take(byte)) continue;
    if (scanner.depth() < 0) return;  // the parser stops there too
    if (scanner.depth() > limits.depth) fail("{} nests deeper than {} levels", source, limits.depth);
    if (byte == '{') keys[scanner.depth()] = 0;
    if (byte == ':' && ++keys[scanner.depth()] > limits.keys)
      fail("{} has an object with more than {} keys", source, limits.keys);
  }
}

// Puts `before` and `after` around each NaN, Infinity and -Infinity.
std::string wrap_non_finite(std::string_view json, std::string_view before, std::string_view after) {
  constexpr std::array<std::string_view, 3> kWords{"NaN", "Infinity", "-Infinity"};
  if (std::ranges::all_of(kWords, [&](auto word) { return json.find(word) == std::string_view::npos; }))
    return std::string(json);
  std::string replaced;
  replaced.reserve(json.size());
  for (JsonScanner scanner; !json.empty();) {
    const auto* word = scanner.take(json[0])
                           ? std::ranges::find_if(kWords, [&](auto each) { return json.starts_with(each); })
                           : kWords.end();
    if (word == kWords.end()) {
      replaced += json[0];
      json.remove_prefix(1);
    } else {
      replaced.append(before).append(*word).append(after);
      json.remove_prefix(word->size());
    }
  }
  return replaced;
}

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

std::string read_text(const std::filesystem::path& path) {
  std::string text = read_file(path);
  check_is_text(text, path.string());
  return text;
}

void check_is_text(std::string_view start, std::string_view source) {
  constexpr std::pair<std::string_view, std::string_view> kSignatures[] = {
      {"\x1F\x8B", "is compressed with gzip; unpack it with gunzip"},
      {"\xFD\x37zXZ", "is compressed with xz; unpack it with unxz"},
      {"\x28\xB5\x2F\xFD", "is compressed with zstd; unpack it with unzstd"},
      {"BZh91AY&SY", "is compressed with bzip2; unpack it with bunzip2"},
      {"PK\x03\x04", "is a zip archive; unpack it with unzip"},
      {"PAR1\x15", "is a Parquet file; convert it to JSON Lines, as pandas' to_json(lines=True) does"},
      {"version https://git-lfs.github.com/spec/",
       "is a Git LFS pointer, and not the file itself; fetch that with git lfs pull"}};
  for (const auto& [signature, cause] : kSignatures) {
    if (start.starts_with(signature)) fail("{} {}", source, cause);
  }
  if (start.starts_with("\xFF\xFE") || start.starts_with("\xFE\xFF") ||
      start.substr(0, 2).find('\0') != std::string_view::npos)
    fail("{} seems to be UTF-16 or UTF-32; save it as UTF-8, or convert it with iconv", source);
}

std::string describe_json_error(const std::exception& error) {
  std::string message = error.what();
  if (message.starts_with("[json.exception")) message.erase(0, message.find(' ') + 1);
  if (message.find("ill-formed UTF-8") != std::string::npos) message += "; files must be UTF-8";
  return message;
}

void refuse_json(std::string_view text, std::string_view source, const std::exception& error) {
  constexpr std::size_t kLongest = 400;  // the message ends with the last token, which may be a whole string
  std::string message = describe_json_error(error);
  if (message.size() > kLongest) message.replace(kLongest / 2, message.size() - kLongest, "...");
  // Drop "line 1": a one-line text is often a line of a file, and the caller gives its real number.
  constexpr std::string_view kFirstLine = "parse error at line 1, ";
  if (message.starts_with(kFirstLine) && text.find('\n') == std::string_view::npos)
    message.replace(0, kFirstLine.size(), "parse error at ");
  fail("{} is not valid JSON: {}", source, message);
}

Json parse_json(std::string_view text, std::string_view source, JsonLimits limits) {
  check_shape(text, source, limits);
  try {
    return Json::parse(text);
  } catch (const Json::exception& error) {
    refuse_json(text, source, error);
  }
}

Json try_parse_json(std::string_view text) {
  try {
    return parse_json(text, "", kUntrustedJson);
  } catch (const Error&) {
    return Json::value_t::discarded;
  }
}

std::string dump_json(const Json& value) {
  return value.dump(-1, ' ', false, Json::error_handler_t::replace);
}

void append_escaped(std::string& json, std::string_view text) {
  for (const char byte : text) {
    if (static_cast<unsigned char>(byte) >= ' ' && byte != '"' && byte != '\\') {
      json += byte;
    } else {
      const std::string quoted = dump_json(std::string{byte});
      json.append(quoted, 1, quoted.size() - 2);
    }
  }
}

std::string box_non_finite(std::string_view json) {
  return wrap_non_finite(json, R"({"__float__":")", R"("})");
}

bool holds_non_finite(const Json& value) {
  return value.is_structured() &&
         (value.contains("__float__") || std::any_of(value.begin(), value.end(), holds_non_finite));
}

std::string repair_python_json(std::string_view json) {
  std::string repaired = wrap_non_finite(json, "\"", "\"");
  replace_lone_surrogates(repaired);
  return repaired;
}

Json read_json(const std::filesystem::path& path) {
  Json value = parse_json(repair_python_json(read_text(path)), path.string());
  if (!value.is_object()) fail("{} holds {} where a JSON object belongs", path.string(), value.type_name());
  return value;
}

}  // namespace forerun
