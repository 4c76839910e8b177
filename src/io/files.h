#pragma once

#include <filesystem>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>

namespace forerun {

// Objects keep their order, which chat templates print. Finding a key takes linear time.
using Json = nlohmann::ordered_json;

std::string read_file(const std::filesystem::path& path);

// `source` names the text in errors. A byte-order mark is skipped.
Json parse_json(std::string_view text, std::string_view source);

// The file must hold an object.
Json read_json(const std::filesystem::path& path);

}  // namespace forerun
