#pragma once

#include <filesystem>
#include <memory>
#include <string>

#include "io/files.h"

namespace forerun {
namespace gguf {
class File;
}

// The files that describe a model, by their Hugging Face names: those in its folder, or their equivalents
// from the metadata of its GGUF file.
class ModelFiles {
 public:
  ModelFiles(std::filesystem::path path);  // implicit on purpose

  const std::filesystem::path& path() const { return path_; }

  bool has(const std::string& name) const;
  std::string text(const std::string& name) const;
  Json json(const std::string& name) const;  // the file must hold an object
  // The path to show for `name` in errors.
  std::string source(const std::string& name) const { return (gguf_ ? path_ : path_ / name).string(); }

 private:
  std::filesystem::path path_;
  std::shared_ptr<const gguf::File> gguf_;
};

}  // namespace forerun
