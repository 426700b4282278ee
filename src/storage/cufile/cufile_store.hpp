#pragma once

#include <filesystem>
#include <functional>
#include <memory>

#include "storage/cufile/cufile_engine.hpp"

namespace headrace::storage::cufile {

/// The DMA capability of a local file, through cuFile. `descriptor` returns an O_DIRECT descriptor
/// that outlives the result, or throws RouteUnavailable. A trial of writing uses a temporary file
/// in `folder`.
std::unique_ptr<DirectStore> open_cufile_store(std::shared_ptr<CuFileEngine> engine, Store& file,
                                               std::filesystem::path folder,
                                               std::function<int()> descriptor);

}  // namespace headrace::storage::cufile
