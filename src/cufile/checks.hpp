// What rules DMA out without opening cuFile's driver, which takes half a second. Passing them
// proves nothing. `root` is where /proc, /sys and /dev are found.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>

#include "config.hpp"
#include "headrace/report.hpp"

namespace headrace::cufile {

std::optional<Reason> check_node(const Config& config, const std::filesystem::path& root);
/// `drive` is a file's st_dev.
std::optional<Reason> check_mount(std::uint64_t drive, const std::filesystem::path& root);

}  // namespace headrace::cufile
