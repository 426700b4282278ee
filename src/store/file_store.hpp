#pragma once

#include <filesystem>
#include <memory>

#include "cufile_engine.hpp"
#include "io_queue.hpp"
#include "store.hpp"

namespace headrace {

/// Opens a regular file. Every call goes to the file that was opened, whatever happens to its name.
/// But where descriptors are scarce a snapshot is closed between uses, and fails once it is
/// renamed.
std::unique_ptr<Store> open_file_store(const std::filesystem::path& path, Opening opening,
                                       const std::shared_ptr<SharedIoQueue>& queue,
                                       const std::shared_ptr<CuFileEngine>& cufile);

}  // namespace headrace
