#pragma once

#include <string>
#include <string_view>
#include <vector>

// Interprets GGUF file names: split parts, quantisations and drafter prefixes.
namespace forerun::gguf {

inline constexpr std::string_view kExtension = ".gguf";

// The names of all parts, given one like m-00001-of-00003.gguf. Any other name is its own only part.
std::vector<std::string> parts_of(const std::string& name);

// The models among `names`, sorted, each by its first part. Skips mmproj and imatrix files.
std::vector<std::string> models_among(const std::vector<std::string>& names);

// The mmproj files among `names`, from the preferred precision down: BF16, F16, F32, and then the others.
std::vector<std::string> mmprojs_among(const std::vector<std::string>& names);

using Words = std::vector<std::string>;
// The words of a name that tell models apart, in lower case. It drops precisions such as Q4_K_M, and
// words such as "mmproj" and "model".
Words model_words(const std::string& name);
Words model_words_of_file(const std::string& path);

// The prefix that marks the file as a drafter, such as "mtp-". Empty if it has none.
std::string_view drafter_kind(const std::string& model);

// The models whose names end with `quant` as a whole word, ignoring case. To match a drafter, `quant` must
// start with its prefix: "mtp-Q8_0".
std::vector<std::string> with_quant(const std::vector<std::string>& models, const std::string& quant);

// The shortest `quant` for which with_quant() finds only `model`: "Q4_K_M", or more of its name.
std::string quant_of(const std::string& model, const std::vector<std::string>& models);

}  // namespace forerun::gguf
