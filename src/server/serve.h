#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "forerun/engine.h"

namespace forerun::server {

struct ServeOptions {
  EngineOptions engine;
  std::string host = "127.0.0.1";
  int port = 8000;
  std::vector<std::string> model_names;  // if given, requests for other models are refused
  std::vector<std::string> api_keys;
  std::vector<std::string> allowed_origins;  // of pages that may call the server; "*" for all
  std::vector<std::string> allowed_hosts;    // more names that a loopback server without keys answers to
  int max_queue = 4096;
  int max_body_bytes = 256 << 20;
  std::optional<int> max_queue_mib;  // for the bodies of all open requests together
  double idle_seconds = 120;

  std::function<SamplingParams(const SamplingParams& recommended)> choose_defaults;
  std::function<void(const std::string& url, const EngineInfo& info)> on_ready;
};

// Serves until SIGTERM or SIGINT, and then until the open requests are answered.
void serve(const ServeOptions& options);

}  // namespace forerun::server
