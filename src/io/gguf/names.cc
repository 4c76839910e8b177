#include "io/gguf/names.h"

#include <fmt/core.h>

#include <algorithm>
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
    if (!name.ends_with(kExtension) || file.find("mmproj") != std::string::npos) continue;
    if (file.starts_with("imatrix") || file.starts_with('.')) continue;
    const int count = count_parts(name);
    models.insert(count == 0 ? name : fmt::format("{}-00001-of-{:05}.gguf", stem_of(name), count));
  }
  return {models.begin(), models.end()};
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
