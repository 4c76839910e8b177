#pragma once

#include <string>
#include <string_view>
#include <vector>

// What the names of GGUF files say.
namespace forerun::gguf {

inline constexpr std::string_view kExtension = ".gguf";

// All parts for a name like m-00001-of-00003.gguf, and else that name alone.
std::vector<std::string> parts_of(const std::string& name);

// Sorted, and of each only the first part. Vision towers and importance matrices are no models.
std::vector<std::string> models_among(const std::vector<std::string>& names);

// The start of its file's name if that marks a drafter, such as "mtp-", and else nothing.
std::string_view drafter_kind(const std::string& model);

// The models whose names end with `quant`, in any case and as whole words. For a drafter, its kind must come
// first: "mtp-Q8_0".
std::vector<std::string> with_quant(const std::vector<std::string>& models, const std::string& quant);

// What with_quant() needs to find only that model: "Q4_K_M", or more of its name.
std::string quant_of(const std::string& model, const std::vector<std::string>& models);

}  // namespace forerun::gguf
