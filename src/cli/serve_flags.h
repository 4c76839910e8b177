#pragma once

#include <CLI/CLI.hpp>
#include <string>
#include <vector>

#include "cli/run.h"
#include "server/serve.h"

namespace forerun::cli {

struct ServeFlags {
  server::ServeOptions options;
  SamplingFlags sampling;
  std::optional<std::string> speculative_config;
  std::optional<std::string> chat_template;
};

// The command must have the engine's flags.
void add_serve_flags(CLI::App& serve, ServeFlags& flags);

// CLI11 would read llama.cpp's -md as -m d.
void rename_md(int argc, char** argv);

}  // namespace forerun::cli
