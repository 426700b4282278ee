#pragma once

#include <memory>

#include "engine/ordered_read.hpp"
#include "table/stored_rows.hpp"

namespace headrace::table {

/// The steps that gather rows as work on a stream. `index` has passed `check_index`. If it is in
/// host memory, it is read and checked now. `name` is for messages. The steps keep `stored`.
std::vector<engine::OrderedRead::Step> ordered_gather_steps(
    const std::shared_ptr<const StoredRows>& stored, const std::string& name, const Tensor& index,
    const RowMemory& memory);

}  // namespace headrace::table
