#pragma once

#include <climits>
#include <exception>
#include <filesystem>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>

namespace forerun {

// Objects keep their order, which chat templates print. Finding a key takes linear time.
using Json = nlohmann::ordered_json;

// For a file that may be left out. A broken link is an error, since its file was meant to be there.
bool is_present(const std::filesystem::path& path);

std::string read_file(const std::filesystem::path& path);
std::string read_text(const std::filesystem::path& path);  // with check_is_text()

constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";

// Text must be UTF-8. Refuses by name what people most often have in its place, given its first bytes.
void check_is_text(std::string_view start, std::string_view source);

// The JSON library's message, for users.
std::string describe_json_error(const std::exception& error);
// Throws that, for the `text` that `source` names.
[[noreturn]] void refuse_json(std::string_view text, std::string_view source, const std::exception& error);

struct JsonLimits {
  int depth = 128;     // copying and printing a value recurse
  int keys = INT_MAX;  // of one object
};
constexpr JsonLimits kUntrustedJson{.keys = 4096};

// `source` names the text in errors. A byte-order mark is skipped.
Json parse_json(std::string_view text, std::string_view source, JsonLimits limits = {});
// For what a model wrote. The result is_discarded() if that is no JSON.
Json try_parse_json(std::string_view text);

// On one line. Bytes that are not UTF-8 become U+FFFD.
std::string dump_json(const Json& value);

// Python writes NaN, Infinity and -Infinity, which JSON lacks. This makes strings of them: a field that is
// never read then does no harm, and one that must be a number is refused by name.
std::string quote_non_finite(std::string_view json);
// For a request, where the string "NaN" would pass for a prompt. NaN becomes {"__float__":"NaN"}, as in
// transformers, which is neither a number nor a text.
std::string box_non_finite(std::string_view json);
bool holds_non_finite(const Json& value);  // such a box, at any depth
// quote_non_finite(), and U+FFFD for the lone surrogates that Python writes for a path that is not UTF-8.
std::string mend_python_json(std::string_view json);

// A config, as Python writes it. The file must hold an object.
Json read_json(const std::filesystem::path& path);

}  // namespace forerun
