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
  EXPECT_EQ(cgroup_total_memory(root_), 5000U);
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

TEST_F(Cgroup, V1HasAHierarchyForEachController) {
  write("proc/self/cgroup", "5:cpuset:/c\n4:memory:/a/b:1\n2:cpu,cpuacct:/c\n1:name=systemd:/\n");
  write("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "-1\n");
  write("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us", "100000\n");
  write("sys/fs/cgroup/memory/a/b:1/memory.limit_in_bytes", "9223372036854771712\n");
  EXPECT_EQ(cgroup_cores(root_), std::nullopt);
  EXPECT_EQ(cgroup_total_memory(root_), std::nullopt);
  EXPECT_EQ(cgroup_free_memory(root_), std::nullopt);
  write("sys/fs/cgroup/cpu,cpuacct/c/cpu.cfs_quota_us", "150000\n");
  write("sys/fs/cgroup/cpu,cpuacct/c/cpu.cfs_period_us", "50000\n");
  write("sys/fs/cgroup/memory/a/memory.limit_in_bytes", "9000\n");
  write("sys/fs/cgroup/memory/a/memory.stat", "cache 10\nrss 20\ntotal_cache 4000\ntotal_rss 3000\n");
  EXPECT_EQ(cgroup_cores(root_), 3U);
  EXPECT_EQ(cgroup_total_memory(root_), 9000U);
  EXPECT_EQ(cgroup_free_memory(root_), 6000U);
}

TEST_F(Cgroup, AV1ContainerSeesOnlyTheEndOfItsPath) {
  write("proc/self/cgroup", "4:memory:/docker/id/inner\n2:cpuacct,cpu:/docker/id\n");
  write("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "200000\n");
  write("sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n");
  write("sys/fs/cgroup/memory/memory.stat", "hierarchical_memory_limit 8000\ntotal_rss 1000\n");
  EXPECT_EQ(cgroup_cores(root_), 2U);
  EXPECT_EQ(cgroup_free_memory(root_), 7000U);
  write("sys/fs/cgroup/memory/inner/memory.limit_in_bytes", "500\n");
  EXPECT_EQ(cgroup_total_memory(root_), 500U);
}

TEST_F(Cgroup, AHybridLayoutHasLimitsInBothVersions) {
  write("proc/self/cgroup", "2:cpu:/\n0::/a\n");
  write("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "1000\n");
  write("sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n");
  write("sys/fs/cgroup/unified/a/memory.max", "100\n");
  write("sys/fs/cgroup/unified/a/memory.stat", "anon 120\n");
  EXPECT_EQ(cgroup_cores(root_), 1U);
  EXPECT_EQ(cgroup_total_memory(root_), 100U);
  EXPECT_EQ(cgroup_free_memory(root_), 0U);
}

}  // namespace
}  // namespace forerun
