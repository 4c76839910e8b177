#include "io/gguf/names.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <set>

#include "base/ascii.h"

namespace forerun::gguf {
namespace {

constexpr std::string_view kPartEnding = "-00000-of-00000.gguf";

// The N in a name that ends with -of-N.gguf, or 0 for any other name.
int count_parts(std::string_view name) {
  if (name.size() < kPartEnding.size()) return 0;
  name.remove_prefix(name.size() - kPartEnding.size());
  const auto fits = [](char own, char form) { return form == '0' ? own >= '0' && own <= '9' : own == form; };
  if (!std::ranges::equal(name, kPartEnding, fits)) return 0;
  return std::stoi(std::string(name.substr(name.rfind('-') + 1)));
}

std::string stem_of(const std::string& name) {
  return name.substr(0, name.size() - (count_parts(name) > 0 ? kPartEnding : kExtension).size());
}

std::string file_name_of(const std::string& path) { return in_lower_case(path.substr(path.rfind('/') + 1)); }

bool is_mmproj(const std::string& name) { return file_name_of(name).find("mmproj") != std::string::npos; }

Words words_in(const std::string& name) {
  Words words(1);
  for (const char letter : in_lower_case(name)) {
    if (std::string_view("-_. ").find(letter) == std::string_view::npos) {
      words.back() += letter;
    } else if (!words.back().empty()) {
      words.emplace_back();
    }
  }
  if (words.back().empty()) words.pop_back();
  return words;
}

// Such as "f16", "iq4" or "mxfp4".
bool starts_precision(const std::string& word) {
  const std::size_t end = word.find_last_not_of("0123456789") + 1;
  constexpr std::array<std::string_view, 8> kKinds{"f", "fp", "bf", "q", "iq", "tq", "mxfp", "nvfp"};
  return end < word.size() && std::ranges::count(kKinds, word.substr(0, end)) > 0;
}

}  // namespace

std::vector<std::string> parts_of(const std::string& name) {
  const int count = count_parts(name);
  if (count == 0) return {name};
  std::vector<std::string> parts(count);
  for (int i = 0; i < count; ++i)
    parts[i] = fmt::format("{}-{:05}-of-{:05}.gguf", stem_of(name), i + 1, count);
  return parts;
}

std::vector<std::string> models_among(const std::vector<std::string>& names) {
  std::set<std::string> models;
  for (const std::string& name : names) {
    const std::string file = file_name_of(name);
    if (!name.ends_with(kExtension) || is_mmproj(name)) continue;
    if (file.starts_with("imatrix") || file.starts_with('.')) continue;
    const int count = count_parts(name);
    models.insert(count == 0 ? name : fmt::format("{}-00001-of-{:05}.gguf", stem_of(name), count));
  }
  return {models.begin(), models.end()};
}

std::vector<std::string> mmprojs_among(const std::vector<std::string>& names) {
  constexpr std::array<std::string_view, 3> kPreferred{"bf16", "f16", "f32"};
  std::set<std::pair<std::ptrdiff_t, std::string>> ranked;
  for (const std::string& name : names) {
    if (!name.ends_with(kExtension) || !is_mmproj(name) || file_name_of(name).starts_with('.')) continue;
    ranked.emplace(std::ranges::find_first_of(kPreferred, words_in(file_name_of(name))) - kPreferred.begin(),
                   name);
  }
  std::vector<std::string> mmprojs;
  mmprojs.reserve(ranked.size());
  for (const auto& [rank, name] : ranked) mmprojs.push_back(name);
  return mmprojs;
}

Words model_words(const std::string& name) {
  constexpr std::array<std::string_view, 7> kCommon{"mmproj", "model", "gguf", "safetensors",
                                                    "hf",     "ud",    "i1"};
  constexpr std::array<std::string_view, 11> kVariants{"0",  "1",  "k",   "s",  "m",  "l",
                                                       "xl", "xs", "xxs", "nl", "moe"};
  Words words;
  bool in_precision = false;
  for (std::string& word : words_in(name)) {
    in_precision = starts_precision(word) || (in_precision && std::ranges::count(kVariants, word) > 0);
    if (!in_precision && std::ranges::count(kCommon, word) == 0) words.push_back(std::move(word));
  }
  return words;
}

Words model_words_of_file(const std::string& path) {
  const std::string name = file_name_of(path);
  return model_words(name.ends_with(kExtension) ? stem_of(name) : name);
}

std::string_view drafter_kind(const std::string& model) {
  for (const std::string_view kind : {"mtp-", "eagle3-", "dflash-", "dspark-"}) {
    if (file_name_of(model).starts_with(kind)) return kind;
  }
  return {};
}

std::vector<std::string> with_quant(const std::vector<std::string>& models, const std::string& quant) {
  std::vector<std::string> found;
  for (const std::string& model : models) {
    const std::string stem = in_lower_case(stem_of(model));
    std::string wanted = in_lower_case(quant);
    if (stem == wanted) return {model};
    if (!wanted.starts_with(drafter_kind(model))) continue;
    wanted.erase(0, drafter_kind(model).size());
    if (!stem.ends_with(wanted)) continue;
    const std::string before = stem.substr(0, stem.size() - wanted.size());
    // "Q4_K_M" must not match UD-Q4_K_M, which is a different quantisation.
    if (std::isalnum(static_cast<unsigned char>(before.back())) == 0 && !before.ends_with("-ud-"))
      found.push_back(model);
  }
  return found;
}

std::string quant_of(const std::string& model, const std::vector<std::string>& models) {
  std::string stem = stem_of(model);
  for (std::size_t i = stem.size(); i-- > 0;) {
    if (stem[i] != '-' && stem[i] != '.' && stem[i] != '/') continue;
    std::string quant = std::string(drafter_kind(model)) + stem.substr(i + 1);
    if (with_quant(models, quant) == std::vector{model}) return quant;
  }
  return stem;
}

}  // namespace forerun::gguf
