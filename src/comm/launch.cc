#include <dlfcn.h>

#include <cstdlib>

#include "base/fail.h"
#include "base/own_folder.h"
#include "comm/peers.h"

namespace forerun {

Launched launched() {
  for (const auto& [rank, size] :
       {std::pair{"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"}, std::pair{"PMI_RANK", "PMI_SIZE"}}) {
    const char* own = std::getenv(rank);
    const char* all = std::getenv(size);
    if (own == nullptr || all == nullptr) continue;
    // Job scripts and containers set PMI_SIZE=1 too. A real launcher also sets PMI_FD or PMI_PORT.
    const bool is_stray = std::string_view(size) == "PMI_SIZE" && std::stoi(all) == 1 &&
                          std::getenv("PMI_FD") == nullptr && std::getenv("PMI_PORT") == nullptr;
    if (!is_stray) return {std::stoi(own), std::stoi(all)};
  }
  return {};
}

std::unique_ptr<Peers> join_launch() {
  const auto path = own_folder() / "libforerun_mpi.so";
  void* module = dlopen(path.c_str(), RTLD_NOW | RTLD_GLOBAL);  // MPI's own plug-ins need its symbols
  if (module == nullptr) fail("cannot load MPI: {}; install libopenmpi-dev, and build again", dlerror());
  return std::unique_ptr<Peers>(reinterpret_cast<Peers* (*)()>(dlsym(module, "forerun_join_launch"))());
}

}  // namespace forerun
