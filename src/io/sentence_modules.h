#pragma once

#include <filesystem>
#include <string>
#include <vector>

// The files in which sentence-transformers describes a model's steps.
namespace forerun {

inline constexpr const char* kModulesFile = "modules.json";
inline constexpr const char* kSentenceConfigFile = "sentence_bert_config.json";
inline constexpr const char* kSentenceModelFile = "config_sentence_transformers.json";

struct SentenceModule {
  std::string type;    // the class without its package, such as Pooling
  std::string folder;  // a name inside the model's folder, or empty
};

std::vector<SentenceModule> read_sentence_modules(const std::filesystem::path& model);

// The files that those modules may have, beside the transformer's own.
std::vector<std::string> files_of_sentence_modules(const std::filesystem::path& model);

}  // namespace forerun
