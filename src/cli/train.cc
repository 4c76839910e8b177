#include "cli/train.h"

#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <filesystem>

#include "base/fail.h"

namespace forerun::cli {
namespace {

constexpr const char* kStart = R"(
import importlib.util, runpy, sys
if not all(map(importlib.util.find_spec, ["forerun", "torch"])):
    sys.exit(f'forerun: {sys.executable} lacks the trainer; in the Forerun folder, run: pip install ".[train]"')
runpy.run_module("forerun.train", run_name="__main__", alter_sys=True)
)";

}  // namespace

void exec_trainer(const std::vector<std::string>& arguments) {
  std::vector<std::string> words{"python3", "-c", kStart, "--engine",
                                 std::filesystem::read_symlink("/proc/self/exe").string()};
  words.insert(words.end(), arguments.begin(), arguments.end());
  std::vector<char*> pointers(words.size() + 1);
  for (std::size_t i = 0; i < words.size(); ++i) pointers[i] = words[i].data();
  execvp(pointers[0], pointers.data());
  fail("cannot start python3, which the trainer needs on PATH: {}", std::strerror(errno));
}

}  // namespace forerun::cli
