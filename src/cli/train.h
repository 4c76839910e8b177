#pragma once

#include <string>
#include <vector>

namespace forerun::cli {

// Becomes the Python trainer, which calls this program for the target's answers.
[[noreturn]] void become_trainer(const std::vector<std::string>& arguments);

}  // namespace forerun::cli
