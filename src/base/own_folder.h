#pragma once

#include <filesystem>
#include <string>

namespace forerun {

// The folder of the running executable or shared library, which holds the shipped drafters and MPI module.
std::filesystem::path own_folder();

// The linker's hash of that program or library, as raw bytes. Empty if it has none.
std::string own_build_id();

}  // namespace forerun
