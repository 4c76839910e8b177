#pragma once

#include <CLI/CLI.hpp>
#include <string>

#include "cli/run.h"
#include "server/serve.h"

namespace forerun::cli {

struct ServeFlags {
  server::ServeOptions options;
  SamplingFlags sampling;
  std::optional<std::string> speculative_config;
  std::optional<std::string> chat_template;
  std::optional<std::string> api_key_file;
  std::string generation_config = "auto";
  std::string generation_overrides = "{}";
};

// `serve` must already have the engine's flags.
void add_serve_flags(CLI::App& serve, ServeFlags& flags);

}  // namespace forerun::cli
