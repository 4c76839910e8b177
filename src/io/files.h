#pragma once

#include <climits>
#include <exception>
#include <filesystem>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>

namespace forerun {

namespace fs = std::filesystem;

// Objects keep their key order, because chat templates print them. Finding a key takes linear time.
using Json = nlohmann::ordered_json;

// Whether an optional file exists. Throws for a broken link, since its file was meant to be there.
bool is_present(const std::filesystem::path& path);

std::string read_file(const std::filesystem::path& path);
std::string read_text(const std::filesystem::path& path);  // read_file(), then check_is_text()

constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";

// Given a file's first bytes, throws if it is gzip, Parquet, UTF-16 or another common non-UTF-8 format.
void check_is_text(std::string_view start, std::string_view source);

// Rewords an exception of the JSON library for users.
std::string describe_json_error(const std::exception& error);
// Throws a parse error in `text` as an Error that names `source`.
[[noreturn]] void refuse_json(std::string_view text, std::string_view source, const std::exception& error);

struct JsonLimits {
  int depth = 128;     // copying and printing a value recurse
  int keys = INT_MAX;  // per object
};
constexpr JsonLimits kUntrustedJson{.keys = 4096};

// `source` names the text in errors. A byte-order mark is skipped.
Json parse_json(std::string_view text, std::string_view source, JsonLimits limits = {});
// Parses untrusted text, such as a model's output. The result is_discarded() if the text is not valid JSON.
Json try_parse_json(std::string_view text);

// Serializes on one line. Bytes that are not UTF-8 become U+FFFD.
std::string dump_json(const Json& value);

// Appends a piece of a JSON string. It does not check for UTF-8, so the piece may end inside a character.
void append_escaped(std::string& json, std::string_view text);

// Makes a file that Python wrote valid JSON. NaN, Infinity and -Infinity become strings, so a field that is
// never read does no harm, and one that must be a number gets an error that names it. The lone surrogates
// that Python writes for non-UTF-8 paths become U+FFFD.
std::string repair_python_json(std::string_view json);

// In a request, the string "NaN" would pass for a prompt. So there NaN and the infinities become objects such
// as {"__float__":"NaN"}, as in transformers.
std::string box_non_finite(std::string_view json);
bool holds_non_finite(const Json& value);  // whether it has such a __float__ object at any depth

// Reads a config file, with repair_python_json(). The file must hold an object.
Json read_json(const std::filesystem::path& path);

}  // namespace forerun
