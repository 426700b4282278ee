// The Store for a local file, with the page cache and DMA as capabilities.
#pragma once

#include <filesystem>
#include <memory>

#include "storage/cufile/cufile_engine.hpp"
#include "storage/local/io_queue.hpp"
#include "storage/store.hpp"

namespace headrace::storage::local {

/// Opens a regular file. Every call goes to the file that was opened, whatever happens to its name.
/// `trusts_dates` is the option trust_file_dates.
std::unique_ptr<Store> open_file_store(const std::filesystem::path& path, Opening opening,
                                       const std::shared_ptr<SharedIoQueue>& queue,
                                       const std::shared_ptr<cufile::CuFileEngine>& cufile,
                                       bool trusts_dates = false);

}  // namespace headrace::storage::local
