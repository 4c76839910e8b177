#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "io/hub_repo.h"

namespace forerun {

// A temporary folder that looks like a complete snapshot, before the weights are downloaded. Each missing
// file is a sparse one of the true size with only its header, so the loaders' own checks run on it.
class HeaderPreview {
 public:
  // `missing` lists the commit's GGUF or safetensors files that its snapshot lacks.
  HeaderPreview(HubRepo& repo, std::string commit, const std::vector<HubFile>& missing);
  HeaderPreview(const HeaderPreview&) = delete;
  HeaderPreview& operator=(const HeaderPreview&) = delete;
  ~HeaderPreview();

  const std::string& commit() const { return commit_; }
  const std::filesystem::path& folder() const { return folder_; }

 private:
  HeaderPreview(std::string commit, std::filesystem::path folder);

  std::string commit_;
  std::filesystem::path folder_;
};

}  // namespace forerun
