// Detects mistakes from the names of the shards in one folder or glob.
#pragma once

#include <functional>
#include <span>
#include <string>
#include <string_view>

namespace headrace::dataset {

/// Throws if some names are of training data and others of validation or test data. `location`
/// names the folder or glob in the message.
void check_one_split(std::string_view location, std::span<const std::string> names);

/// Throws if numbered names skip a number, or stop short of their "-of-" total. A name that fails
/// `is_selected` does not count as missing.
void check_no_gaps(std::string_view location, std::span<const std::string> names,
                   const std::function<bool(const std::string&)>& is_selected);

}  // namespace headrace::dataset
