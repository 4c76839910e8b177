#pragma once

#include <string>
#include <vector>

namespace forerun::cli {

// Replaces this process with the Python trainer, which runs this program to get the target's answers.
[[noreturn]] void exec_trainer(const std::vector<std::string>& arguments);

}  // namespace forerun::cli
