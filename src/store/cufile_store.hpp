#pragma once

#include <filesystem>
#include <functional>
#include <memory>

#include "cufile_engine.hpp"

namespace headrace {

/// A file's path through cuFile. `descriptor` gives one with O_DIRECT that outlives the result, or
/// throws a Refusal. A trial of writing uses a temporary file in `folder`.
std::unique_ptr<DirectStore> open_cufile_store(std::shared_ptr<CuFileEngine> engine, Store& file,
                                               std::filesystem::path folder,
                                               std::function<int()> descriptor);

}  // namespace headrace
