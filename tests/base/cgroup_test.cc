#include "base/cgroup.h"

#include <gtest/gtest.h>
#include <unistd.h>

#include <fstream>
#include <string>

namespace forerun {
namespace {

namespace fs = std::filesystem;

class Cgroup : public testing::Test {
 protected:
  void TearDown() override { fs::remove_all(root_); }

  void write(const fs::path& name, const std::string& text) const {
    fs::create_directories((root_ / name).parent_path());
    std::ofstream(root_ / name) << text;
  }

  fs::path root_ = fs::path(testing::TempDir()) / ("forerun-cgroup-" + std::to_string(getpid()));
};

TEST_F(Cgroup, TheTightestAncestorDecides) {
  write("proc/self/cgroup", "4:memory:/other\n0::/a/b/c\n");
  write("sys/fs/cgroup/other/memory.max", "1\n");
  write("sys/fs/cgroup/a/cpu.max", "250000 100000\n");
  write("sys/fs/cgroup/a/b/cpu.max", "max 100000\n");
  write("sys/fs/cgroup/a/b/c/cpu.max", "800000 100000\n");
  write("sys/fs/cgroup/a/memory.max", "max\n");
  write("sys/fs/cgroup/a/b/memory.max", "9000\n");
  write("sys/fs/cgroup/a/b/memory.stat", "file 500\nanon 7000\n");
  write("sys/fs/cgroup/a/b/c/memory.max", "5000\n");
  EXPECT_EQ(cgroup_cores(root_), 3U);
  EXPECT_EQ(cgroup_free_memory(root_), 2000U);
}

TEST_F(Cgroup, AContainerHasItsLimitsAtTheTop) {
  write("proc/self/cgroup", "0::/\n");
  EXPECT_EQ(cgroup_cores(root_), std::nullopt);
  EXPECT_EQ(cgroup_free_memory(root_), std::nullopt);
  write("sys/fs/cgroup/cpu.max", "50000 100000\n");
  write("sys/fs/cgroup/memory.max", "4096\n");
  EXPECT_EQ(cgroup_cores(root_), 1U);
  EXPECT_EQ(cgroup_free_memory(root_), 4096U);
}

}  // namespace
}  // namespace forerun
