#pragma once

#include <chrono>
#include <filesystem>
#include <string>

namespace forerun {

// The settings in huggingface_hub's environment variables. An empty variable counts as unset.
struct HubSettings {
  std::filesystem::path cache;
  std::string endpoint;  // with its scheme and without a final slash
  std::string token;     // or empty
  bool offline = false;
  std::chrono::seconds lookup_timeout{};
  std::chrono::seconds download_timeout{};
};

HubSettings read_hub_settings();

}  // namespace forerun
