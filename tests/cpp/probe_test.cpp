// The doctor's probes, on pretended /sys and /proc.
#include <fmt/core.h>

#include <cstring>

#include "test_model.hpp"
#include "tools/doctor/probes.hpp"
#include "util/arithmetic.hpp"

namespace headrace::test {
namespace {

using namespace tools::doctor;
using testing::ElementsAre;

class Probes : public testing::Test {
 protected:
  void link(const fs::path& name, const fs::path& target) const {
    fs::create_directories((root / name).parent_path());
    fs::create_directories(root / target);
    fs::create_directory_symlink(root / target, root / name);
  }

  static fs::path pci(const std::string& address) {
    return "sys/devices/pci0000:40/0000:40:01.0/" + address;
  }

  fs::path local_disk(const std::string& controller, const std::string& address) const {
    const fs::path place = pci(address) / "nvme" / controller;
    folder.write(place / "transport", "pcie\n");
    folder.write(place / "model", "Model X   \n");
    return place / (controller + "n1");
  }

  void mount(const std::string& numbers, const std::string& point, const std::string& rest) {
    table +=
        fmt::format("{} 1 {} / {} rw,relatime shared:1 - {}\n", table.size(), numbers, point, rest);
    folder.write("proc/self/mountinfo", table);
  }

  void network() const {
    folder.write("proc/net/route",
                 "Iface\tDestination\tGateway\tFlags\tRefCnt\tUse\tMetric\tMask\n"
                 "eth0\t00000000\t0100000A\t0003\t0\t0\t100\t00000000\n"
                 "bond0\t000200C0\t00000000\t0001\t0\t0\t0\t00FFFFFF\n");
    link("sys/class/net/bond0/lower_ib0", "sys/class/net/ib0");
    link("sys/class/net/ib0/device", pci("0000:43:00.0"));
  }

  std::vector<std::string> layers(const fs::path& path = "/data/model") const {
    std::vector<std::string> lines;
    for (const tools::doctor::StorageLayer& each :
         tools::doctor::probe_storage(path, root).layers) {
      std::string line = fmt::format("{} {}", each.depth, each.kind);
      for (const auto& part : {each.name, each.detail, each.transport, each.address}) {
        if (!part.empty()) line += '|' + part;
      }
      lines.push_back(line);
    }
    return lines;
  }

  tools::doctor::PciNode probed(const char* kind) const {
    tools::doctor::PciNode node{.kind = kind, .address = "0000:41:00.0"};
    tools::doctor::probe_pci(node, root);
    return node;
  }

  const Folder folder;
  const fs::path root = fs::canonical(folder.path());
  const fs::path device = "sys/bus/pci/devices/0000:41:00.0";
  std::string table;
};

TEST_F(Probes, FollowLvmOnRaidOnPartitionsToTheDrives) {
  const fs::path block = "sys/devices/virtual/block";
  mount("8:1", "/", "ext4 /dev/sda1 rw");
  mount("253:0", "/data", "xfs /dev/mapper/vg-lv rw");
  mount("8:2", "/data/mod", "ext4 /dev/sda2 rw");
  link("sys/dev/block/253:0", block / "dm-0");
  folder.write(block / "dm-0/dm/uuid", "LVM-abc\n");
  folder.write(block / "dm-0/dm/name", "vg-lv\n");
  link(block / "dm-0/slaves/md0", block / "md0");
  folder.write(block / "md0/md/level", "raid0\n");
  const fs::path partition = local_disk("nvme0", "0000:41:00.0") / "nvme0n1p2";
  folder.write(partition / "partition", "2\n");
  link(block / "md0/slaves/nvme0n1p2", partition);
  link(block / "md0/slaves/nvme1n1", local_disk("nvme1", "10000:42:00.0"));
  EXPECT_THAT(layers(),
              ElementsAre("0 mount|/data|xfs", "1 dm|dm-0|LVM vg-lv", "2 md|md0|raid0",
                          "3 partition|nvme0n1p2", "4 disk|nvme0n1",
                          "5 controller|nvme0|Model X|pcie|0000:41:00.0", "3 disk|nvme1n1",
                          "4 controller|nvme1|Model X|pcie|10000:42:00.0"));
  EXPECT_EQ(tools::doctor::probe_storage("/data", root).has_udev_data, false);
  folder.write("run/udev/data/b253:0", "E:ID_FS_USAGE=filesystem\nE:ID_FS_TYPE=xfs\n");
  EXPECT_EQ(tools::doctor::probe_storage("/data", root).has_udev_data, true);
}

TEST_F(Probes, FollowMultipathOverFabricsToTheNic) {
  const fs::path subsystem = "sys/devices/virtual/nvme-subsystem/nvme-subsys0";
  const fs::path controller = "sys/devices/virtual/nvme-fabrics/ctl/nvme3";
  network();
  mount("259:0", "/data", "xfs /dev/nvme0n1 rw");
  link("sys/dev/block/259:0", subsystem / "nvme0n1");
  folder.write(controller / "transport", "rdma\n");
  folder.write(controller / "address", "traddr=192.0.2.7,trsvcid=4420\n");
  const auto wanted =
      ElementsAre("0 mount|/data|xfs", "1 disk|nvme0n1|multipath", "2 controller|nvme3|rdma",
                  "3 server|192.0.2.7|through bond0|rdma|0000:43:00.0");
  link(subsystem / "nvme3", controller);
  EXPECT_THAT(layers(), wanted);
  fs::remove(root / subsystem / "nvme3");
  link(subsystem / "nvme0n1/multipath/nvme0c3n1", controller / "nvme0c3n1");
  EXPECT_THAT(layers(), wanted);
}

TEST_F(Probes, FollowAnOverlayAndALoopToTheMountsUnderThem) {
  mount("259:0", "/disk", "ext4 /dev/nvme0n1 rw");
  mount("7:0", "/my\\040image", "ext4 /dev/loop0 rw");
  mount("0:50", "/data", "overlay overlay rw,lowerdir=/x,upperdir=/my\\040image/up\\054per");
  link("sys/dev/block/259:0", local_disk("nvme0", "0000:41:00.0"));
  link("sys/dev/block/7:0", "sys/devices/virtual/block/loop0");
  folder.write("sys/devices/virtual/block/loop0/loop/backing_file", "/disk/image\n");
  folder.write("disk/image", "");
  EXPECT_THAT(layers(), ElementsAre("0 mount|/data|overlay")) << "its layers are out of reach";
  folder.write("my image/up,per/file", "");
  EXPECT_THAT(layers(),
              ElementsAre("0 mount|/data|overlay", "1 mount|/my image|ext4",
                          "2 loop|loop0|/disk/image", "3 mount|/disk|ext4", "4 disk|nvme0n1",
                          "5 controller|nvme0|Model X|pcie|0000:41:00.0"));
}

TEST_F(Probes, FollowBtrfsToAllItsDevices) {
  mount("0:34", "/data", "btrfs /dev/nvme1n1 rw");
  link("sys/class/block/nvme1n1", local_disk("nvme1", "0000:42:00.0"));
  link("sys/fs/btrfs/other/devices/nvme2n1", local_disk("nvme2", "0000:43:00.0"));
  link("sys/fs/btrfs/this/devices/nvme0n1", local_disk("nvme0", "0000:41:00.0"));
  link("sys/fs/btrfs/this/devices/nvme1n1", local_disk("nvme1", "0000:42:00.0"));
  EXPECT_THAT(layers(),
              ElementsAre("0 mount|/data|btrfs", "1 disk|nvme0n1",
                          "2 controller|nvme0|Model X|pcie|0000:41:00.0", "1 disk|nvme1n1",
                          "2 controller|nvme1|Model X|pcie|0000:42:00.0"));
}

TEST_F(Probes, TellSoftRoceFromRdma) {
  network();
  mount("0:61", "/data", "nfs4 host:/a rw,proto=rdma,addr=192.0.2.7");
  folder.write("sys/class/infiniband/rxe0/parent", "eth0\n");
  EXPECT_EQ(layers().at(1), "1 server|192.0.2.7|through bond0|rdma|0000:43:00.0");
  folder.write("sys/class/infiniband/rxe0/parent", "bond0\n");
  EXPECT_EQ(layers().at(1), "1 server|192.0.2.7|through bond0|rxe|0000:43:00.0");
}

TEST_F(Probes, FindTheNicOfANetworkFileSystem) {
  network();
  folder.write(
      "proc/net/ipv6_route",
      "20010db8001000000000000000000000 2c 0 00 0 00000100 00000001 00000000 00000001 ib0\n"
      "00000000000000000000000000000000 00 0 00 0 00000400 00000001 00000000 00000003 eth0\n");
  mount("0:60", "/tcp", "nfs4 host:/a rw,proto=tcp,addr=198.51.100.1,password=hidden");
  mount("0:61", "/rdma", "nfs host:/a rw,mountproto=tcp,proto=rdma6,addr=2001:db8:1f::1");
  mount("0:62", "/lustre", "lustre 192.0.2.9@o2ib1:192.0.2.10@o2ib1:/fs rw");
  EXPECT_EQ(layers("/tcp").at(1), "1 server|198.51.100.1|through eth0|tcp");
  EXPECT_EQ(layers("/rdma").at(1), "1 server|2001:db8:1f::1|through ib0|rdma|0000:43:00.0");
  EXPECT_EQ(layers("/lustre").at(1), "1 server|192.0.2.9|through bond0|rdma|0000:43:00.0");
  EXPECT_EQ(tools::doctor::interface_to("2001:db8:20::1", root), "eth0");
  EXPECT_EQ(tools::doctor::probe_storage("/tcp", root).mount->options,
            "rw,relatime,rw,proto=tcp,addr=198.51.100.1");
}

TEST_F(Probes, AcsIsUnknownWithoutTheWholeConfigurationSpace) {
  Bytes config(4096, '\0');
  const auto put = [&](std::size_t at, std::uint32_t word) {
    std::memcpy(&config[at], &word, sizeof word);
    folder.write(device / "config", config);
  };
  put(0x100, 0x1001'0001);  // a list that loops
  EXPECT_EQ(probed("bridge").acs, 0U);
  put(0x100, 0xf241'0001);
  put(0xf24, 0x0001'000d);
  put(0xf28, 0x001d'007f);
  EXPECT_EQ(probed("bridge").acs, 0x1dU);
  folder.write(device / "config", config.substr(0, 64));
  EXPECT_EQ(probed("bridge").acs, std::nullopt);
}

TEST_F(Probes, ReadADevicesStateAndLeaveTheRestUnknown) {
  folder.write(device / "current_link_speed", "Unknown\n");
  folder.write(device / "current_link_width", "0\n");
  const tools::doctor::PciNode blank = probed("drive");
  EXPECT_FALSE(blank.speed || blank.width || blank.temperature || blank.interrupts);
  EXPECT_EQ(blank.iommu, "");

  for (const auto& [name, text] : std::initializer_list<std::pair<const char*, const char*>>{
           {"current_link_speed", "8.0 GT/s PCIe"},
           {"max_link_speed", "16.0 GT/s PCIe"},
           {"current_link_width", "2"},
           {"max_link_width", "4"},
           {"iommu_group/type", "DMA-FQ"},
           {"nvme/nvme0/hwmon3/temp1_input", "71850"},
           {"nvme/nvme0/hwmon3/temp1_max", "74850"},
           {"msi_irqs/40", "msix"},
           {"msi_irqs/41", "msix"},
           {"local_cpulist", "8-15"},
           {"resource",
            "0x00000000a0000000 0x00000000a0ffffff 0x0\n0x0 0x0 0x0\n"
            "0x0000200000000000 0x0000201fffffffff 0x0"}}) {
    folder.write(device / name, std::string(text) + '\n');
  }
  folder.write("proc/irq/40/effective_affinity_list", "0\n");
  folder.write("proc/irq/41/smp_affinity_list", "2-3\n");
  const tools::doctor::PciNode drive = probed("drive");
  EXPECT_EQ(std::tuple(drive.speed, drive.max_speed, drive.width, drive.max_width),
            std::tuple(8, 16, 2, 4));
  EXPECT_EQ(drive.iommu, "DMA-FQ");
  EXPECT_EQ(std::pair(*drive.temperature, *drive.temperature_limit), std::pair(71.85, 74.85));
  EXPECT_EQ(std::tuple(drive.interrupts, drive.interrupt_cpus, drive.has_local_interrupts),
            std::tuple(2, 3, false));
  EXPECT_EQ(probed("gpu").largest_bar, 128 * KiB * MiB);
}

TEST_F(Probes, ReadTheDriversAndCuFilesSettings) {
  EXPECT_EQ(tools::doctor::probe_host(root).has_peer_memory, std::nullopt);
  folder.write("sys/module/nvidia_peermem/version", "");
  folder.write("sys/module/nvme_core/parameters/multipath", "Y\n");
  folder.write("proc/driver/nvidia-fs/stats", "");
  folder.write("etc/cufile.json",
               "\xef\xbb\xbf{ // comment\r\n\"denylist\": {\"mounts\": [\"/data\"]}}");
  EXPECT_THAT(tools::doctor::probe_host(root).nvfs_hooks, testing::IsEmpty());
  folder.write(
      "proc/kallsyms",
      "0 t nvme_vendor_show\t[nvme]\n0 T nvme_rdma_v1_register_nvfs_dma_ops\t[nvme_rdma]\n");
  const tools::doctor::HostFacts host = tools::doctor::probe_host(root);
  EXPECT_EQ(std::pair(host.nvfs_hooks.at("nvme"), host.nvfs_hooks.at("nvme_rdma")),
            std::pair(false, true));
  EXPECT_EQ(std::tuple(host.has_peer_memory, host.nvme_multipath), std::tuple(true, true));
  EXPECT_EQ(std::pair(host.gds->has_driver, host.gds->has_devices), std::pair(true, false));
  EXPECT_THAT(host.cufile_lists.at("denylist.mounts"), ElementsAre("/data"));
  folder.write("etc/cufile.json", "{");
  EXPECT_THAT(tools::doctor::probe_host(root).cufile_config_error,
              testing::HasSubstr("cufile.json"));
}

}  // namespace
}  // namespace headrace::test
