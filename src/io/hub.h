#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <string>
#include <vector>

namespace forerun {

// In bytes of one file. `done` starts where an earlier download ended, and reaches `total`.
struct DownloadProgress {
  std::string file;
  std::uint64_t done, total;
};

struct HubRequest {
  bool weights = true;  // false: configs and tokenizer only, unless they lie in a GGUF file
  // Called often, on the caller's thread. What it throws ends the download, which a later call resumes.
  std::function<void(const DownloadProgress&)> on_progress;
  bool or_torch_archive = false;  // pytorch_model.bin will do where there are no safetensors
};

// The folder or the GGUF file of a model. `model` is one of those, a folder with one GGUF model, or a hub id:
// owner/name, optionally with :quant and @revision.
// What the Hugging Face cache lacks is downloaded into it. A cached revision is not checked for updates.
std::filesystem::path resolve_model(const std::string& model, const HubRequest& request);

// The same for a repository that is no model, and must have just these files.
std::filesystem::path resolve_files(const std::string& name, const std::vector<std::string>& files,
                                    const HubRequest& request);

}  // namespace forerun
