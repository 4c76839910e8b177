#pragma once

#include <CLI/CLI.hpp>
#include <string>
#include <vector>

namespace forerun::cli {

// Parses the words after the program's name, which runs the subcommand. It first rewrites what CLI11 would
// misread or refuse: the flags of vLLM and llama.cpp, underscores in a flag, long flags with one dash, and a
// list that runs into MODEL. Throws a CLI::ParseError for a line that does not parse.
void parse_command_line(CLI::App& app, const std::vector<std::string>& words);

}  // namespace forerun::cli
