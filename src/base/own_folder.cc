#include "base/own_folder.h"

#include <dlfcn.h>
#include <link.h>

#include <algorithm>
#include <span>

#include "base/host_device.h"

namespace forerun {
namespace {

const char kInside = 0;

}  // namespace

std::filesystem::path own_folder() {
  Dl_info unused;
  link_map* holder = nullptr;
  dladdr1(&kInside, &unused, reinterpret_cast<void**>(&holder), RTLD_DL_LINKMAP);
  std::error_code gone;
  return std::filesystem::weakly_canonical(*holder->l_name != 0 ? holder->l_name : "/proc/self/exe", gone)
      .parent_path();
}

std::string own_build_id() {
  std::string id;
  const auto visit = [](dl_phdr_info* module, std::size_t, void* result) {
    const std::span segments(module->dlpi_phdr, module->dlpi_phnum);
    const auto here = reinterpret_cast<std::uintptr_t>(&kInside) - module->dlpi_addr;
    if (std::ranges::none_of(segments, [&](const auto& own) { return here - own.p_vaddr < own.p_memsz; }))
      return 0;
    for (const auto& segment : segments) {
      // NOLINTNEXTLINE(performance-no-int-to-ptr)
      const auto* notes = reinterpret_cast<const char*>(module->dlpi_addr + segment.p_vaddr);
      for (std::size_t at = 0; segment.p_type == PT_NOTE && at < segment.p_memsz;) {
        const auto& note = *reinterpret_cast<const ElfW(Nhdr)*>(notes + at);
        at = round_up<std::size_t>(at + sizeof note + note.n_namesz, segment.p_align);
        if (note.n_type == NT_GNU_BUILD_ID)
          static_cast<std::string*>(result)->assign(notes + at, note.n_descsz);
        at = round_up<std::size_t>(at + note.n_descsz, segment.p_align);
      }
    }
    return 1;
  };
  dl_iterate_phdr(visit, &id);
  return id;
}

}  // namespace forerun
