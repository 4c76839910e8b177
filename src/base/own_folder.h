#pragma once

#include <filesystem>

namespace forerun {

// The folder of the running executable or shared library, which holds the shipped drafters and MPI module.
std::filesystem::path own_folder();

}  // namespace forerun
