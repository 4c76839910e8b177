#pragma once

#include <filesystem>

namespace forerun {

// The folder of the program or the library that holds this code. The shipped drafters and the MPI module lie
// in it.
std::filesystem::path own_folder();

}  // namespace forerun
