#include "base/own_folder.h"

#include <dlfcn.h>
#include <link.h>

namespace forerun {

std::filesystem::path own_folder() {
  static const char kInside = 0;
  Dl_info unused;
  link_map* holder = nullptr;
  dladdr1(&kInside, &unused, reinterpret_cast<void**>(&holder), RTLD_DL_LINKMAP);
  std::error_code gone;
  return std::filesystem::weakly_canonical(*holder->l_name != 0 ? holder->l_name : "/proc/self/exe", gone)
      .parent_path();
}

}  // namespace forerun
