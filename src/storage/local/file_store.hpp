// The Store for a local file, with the page cache and DMA as capabilities.
#pragma once

#include <sys/stat.h>

#include <filesystem>
#include <memory>

#include "storage/cufile/cufile_engine.hpp"
#include "storage/local/io_queue.hpp"
#include "storage/store.hpp"

namespace headrace::storage::local {

/// Opens a regular file. Every call goes to the file that was opened, whatever happens to its name.
std::unique_ptr<Store> open_file_store(const std::filesystem::path& path, Opening opening,
                                       const std::shared_ptr<SharedIoQueue>& queue,
                                       const std::shared_ptr<cufile::CuFileEngine>& cufile);

/// Calls fstat on the store's descriptor, and throws if that fails.
struct stat status_of_open_file(const StoreTraits& file);

/// The inode number of a closed file may pass to a new one with any mtime, so then the ctime is
/// compared. For a file that stayed open it is the mtime, since a rename changes the ctime.
enum class StayedOpen : std::uint8_t { no, yes };

/// Throws unless the two results of stat are of one file with the same content.
void check_file_unchanged(const struct stat& opened, const struct stat& now,
                          const StoreTraits& file, StayedOpen stayed_open);

}  // namespace headrace::storage::local
