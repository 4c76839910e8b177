#include "io/sentence_modules.h"

#include <nlohmann/json.hpp>

#include "base/fail.h"
#include "io/fields.h"

namespace forerun {

std::vector<SentenceModule> read_sentence_modules(const std::filesystem::path& model) {
  constexpr std::size_t kMaxModules = 64;
  const std::string source = (model / kModulesFile).string();
  const Json listed{{"modules", parse_json(read_file(source), source)}};
  std::vector<SentenceModule> modules;
  for (const Fields& fields : Fields(listed, source + ": ").objects("modules")) {
    const std::string type = fields.required_text("type");
    const std::string folder = fields.text("path").value_or("");
    if (folder.find('/') != std::string::npos || folder.starts_with('.'))
      fields.refuse("path", "the name of a folder beside this file");
    modules.push_back({type.substr(type.rfind('.') + 1), folder});
  }
  if (modules.size() > kMaxModules) fail("{} lists over {} modules; fetch it again", source, kMaxModules);
  return modules;
}

std::vector<std::string> files_of_sentence_modules(const std::filesystem::path& model) {
  std::vector<std::string> names{kSentenceConfigFile, kSentenceModelFile};
  std::vector<SentenceModule> modules;
  try {
    modules = read_sentence_modules(model);
  } catch (const Error&) {
    return names;  // loading reports the fault, if it needs the modules
  }
  for (const auto& [type, folder] : modules) {
    if (folder.empty() || type == "Normalize") continue;
    names.push_back(folder + "/config.json");
    if (type == "Dense") names.push_back(folder + "/model.safetensors");
  }
  return names;
}

}  // namespace forerun
