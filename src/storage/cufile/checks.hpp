// Checks that rule DMA out without opening cuFile's driver, which takes half a second. Passing them
// proves nothing. `root` is where /proc, /sys and /dev are found.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>

#include "headrace/report.hpp"
#include "node/mounts.hpp"
#include "storage/cufile/config.hpp"

namespace headrace::storage::cufile {

struct NodeState {
  bool forces_compat = false;
  bool uses_p2pdma = false;
  bool has_driver = false;  ///< nvidia-fs
  bool has_devices = false;
  bool lacks_module_list = false;
};

NodeState read_node_state(const Config& config, const std::filesystem::path& root);
std::optional<Reason> check_node(const NodeState& node);
/// The reason to give when Config has thrown this error.
Reason bad_config(std::string_view error);

/// `device` is the kernel's name for the block device under it, if there is one.
std::optional<Reason> check_mount(const node::Mount& mount, std::string_view device);
/// `drive` is a file's st_dev.
std::optional<Reason> check_mount(std::uint64_t drive, const std::filesystem::path& root);

}  // namespace headrace::storage::cufile
