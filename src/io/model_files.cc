#include "io/model_files.h"

#include <map>
#include <nlohmann/json.hpp>
#include <utility>

#include "io/gguf/architectures.h"
#include "io/gguf/vocabulary.h"

namespace forerun {
namespace {

const std::map<std::string, Json (*)(const gguf::File&)> kGgufConfigs{
    {"config.json", gguf::config_of},
    {"generation_config.json", gguf::generation_config_of},
    {"tokenizer_config.json", gguf::tokenizer_config_of}};

}  // namespace

ModelFiles::ModelFiles(std::filesystem::path path)
    : path_(std::move(path)), gguf_(gguf::is_file(path_) ? std::make_shared<gguf::File>(path_) : nullptr) {}

bool ModelFiles::has(const std::string& name) const {
  if (!gguf_) return is_present(path_ / name);
  return name == "tokenizer.json" ? gguf::has_tokenizer(*gguf_) : kGgufConfigs.contains(name);
}

std::string ModelFiles::text(const std::string& name) const {
  if (!gguf_) return read_text(path_ / name);
  return name == "tokenizer.json" ? gguf::tokenizer_of(*gguf_) : dump_json(json(name));
}

Json ModelFiles::json(const std::string& name) const {
  return gguf_ ? kGgufConfigs.at(name)(*gguf_) : read_json(path_ / name);
}

}  // namespace forerun
