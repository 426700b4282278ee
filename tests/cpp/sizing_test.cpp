// Reading a node's limits, and sizing the pipeline for them.
#include "engine/sizing.hpp"

#include <numeric>

#include "engine/slot_pool.hpp"
#include "test_model.hpp"

namespace headrace::test {
namespace {

using testing::ElementsAre;

node::CpuAllowance first_cores(unsigned count) {
  node::CpuAllowance cores{std::vector<int>(count), count, count};
  std::iota(cores.cpus.begin(), cores.cpus.end(), 0);
  return cores;
}

TEST(Node, AnAncestorsQuotaCounts) {
  const Folder root;
  root.write("proc/self/cgroup", "0::/pod/job\n");
  root.write("sys/fs/cgroup/pod/job/cpu.max", "max 100000\n");
  EXPECT_EQ(node::cpu_allowance(root.path()).usable, node::cpu_allowance(root.path()).cpus.size());
  root.write("sys/fs/cgroup/pod/cpu.max", "50000 100000\n");
  EXPECT_EQ(node::cpu_allowance(root.path()).usable, 1U);
}

TEST(Node, AVersionOneQuotaCounts) {
  const Folder root;
  root.write("proc/self/cgroup", "5:memory:/a\n4:cpu,cpuacct:/docker/unseen\n");
  root.write("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "100000\n");
  root.write("sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n");
  EXPECT_EQ(node::cpu_allowance(root.path()).usable, 1U);
}

TEST(Node, TheCgroupLimitsHostMemoryButItsCacheGivesWay) {
  const Folder root;
  root.write("proc/meminfo", "MemAvailable: 1000 kB\nSwapFree: 0 kB\n");
  EXPECT_EQ(node::available_host_memory(root.path()), 1000 * KiB);
  root.write("proc/self/cgroup", "0::/\n");
  root.write("sys/fs/cgroup/memory.max", "5000\n");
  root.write("sys/fs/cgroup/memory.stat", "anon 1000\nfile 4000\n");
  EXPECT_EQ(node::available_host_memory(root.path()), 4000U);
}

TEST(Node, FindsTheNumaNodeOfAGpu) {
  const Folder root;
  root.write("sys/bus/pci/devices/0000:5d:00.0/numa_node", "1\n");
  root.write("sys/bus/pci/devices/0000:5d:00.0/local_cpulist", "4-6,12\n");
  root.write("sys/bus/pci/devices/0000:01:00.0/numa_node", "-1\n");
  const node::NumaNode node =
      node::numa_node_of("0000:5D:00.0", root.path()).value_or(node::NumaNode());
  EXPECT_EQ(node.id, 1);
  EXPECT_THAT(node.cpus, ElementsAre(4, 5, 6, 12));
  EXPECT_FALSE(node::numa_node_of("0000:01:00.0", root.path()));
}

TEST(Sizing, ThreadsKeepToTheGpusNodeWhereTheyMay) {
  const engine::Sizing near =
      engine::size_pipeline({}, first_cores(8), node::NumaNode{1, {4, 5, 6, 7, 8}});
  EXPECT_EQ(near.threads, 4U);
  EXPECT_THAT(near.cpus, ElementsAre(4, 5, 6, 7));
  const engine::Sizing far = engine::size_pipeline({}, first_cores(8), node::NumaNode{1, {8, 9}});
  EXPECT_EQ(far.threads, 8U);
  EXPECT_THAT(codes(far.fallbacks), ElementsAre("numa_remote"));
}

TEST(Sizing, SlotsAndWindowsFitEveryBudget) {
  Random random(5);
  for (int round = 0; round < 2000; ++round) {
    const node::Settings settings{.threads = pick(random, 1, 64),
                                  .pinned_budget = pick(random, MiB, MiB << pick(random, 0, 10)),
                                  .scratch_budget = pick(random, MiB, MiB << pick(random, 0, 10)),
                                  .chunk_size = pick(random, 128 * KiB, 256 * MiB),
                                  .queue_depth = pick(random, 1, 64)};
    const engine::Sizing sizing = engine::size_pipeline(
        settings, first_cores(static_cast<unsigned>(pick(random, 1, 32))), std::nullopt, {MiB, 16});
    ASSERT_EQ(sizing.subslot_size > 0, sizing.divided_slots > 0);
    ASSERT_LT(sizing.divided_slots, sizing.slots);
    ASSERT_GE(sizing.slots, 2U);
    ASSERT_GE(sizing.window_size, sizing.slot_size);
    ASSERT_LE(sizing.slots * sizing.slot_size + engine::Sizing::windows * sizing.window_size,
              settings.pinned_budget);
    ASSERT_LE(2 * sizing.slot_size, settings.scratch_budget);
  }
}

TEST(Sizing, SubslotsNeedRoomForThreeBatches) {
  const auto divided = [](std::uint64_t budget, unsigned cores, device::Batching batching) {
    return engine::size_pipeline({.pinned_budget = budget}, first_cores(cores), std::nullopt,
                                 batching)
        .divided_slots;
  };
  EXPECT_EQ(divided(256 * MiB, 16, {MiB, 16}), 16U);
  EXPECT_EQ(divided(64 * MiB, 16, {MiB, 16}), 0U);
  EXPECT_EQ(divided(256 * MiB, 2, {MiB, 16}), 0U);
  EXPECT_EQ(divided(256 * MiB, 16, {}), 0U);
}

TEST(SlotPool, SubslotsLeaveSomeSlotsWholeAndJoinAgain) {
  engine::SlotPool pool(3, 128 * KiB, std::nullopt);
  pool.divide(2, 48 * KiB);
  for (int round = 0; round < 2; ++round) {
    std::map<const std::byte*, engine::Lease> subslots;
    while (pool.has_free_subslot()) {
      const engine::Lease subslot = pool.lease_subslot();
      ASSERT_TRUE(subslots.emplace(subslot.bytes().data(), subslot).second);
    }
    ASSERT_EQ(subslots.size(), 4U);
    const engine::Lease whole = pool.lease();
    EXPECT_EQ(whole.bytes().size(), 128 * KiB);
    std::vector<std::size_t> leased;
    for (const auto& [start, subslot] : subslots) {
      EXPECT_NE(subslot.slot, whole.slot);
      pool.release(subslot);
      leased.push_back(pool.leased());
    }
    EXPECT_THAT(leased, ElementsAre(3, 2, 2, 1));
    pool.release(whole);
  }
}

}  // namespace
}  // namespace headrace::test
