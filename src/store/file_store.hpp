#pragma once

#include <filesystem>
#include <memory>

#include "cufile_engine.hpp"
#include "io_queue.hpp"
#include "store.hpp"

namespace headrace {

/// Opens a regular file. Every call goes to the file that was opened, whatever happens to its name.
std::unique_ptr<Store> open_file_store(const std::filesystem::path& path, Opening opening,
                                       std::shared_ptr<SharedIoQueue> queue,
                                       std::shared_ptr<CuFileEngine> cufile);

}  // namespace headrace
