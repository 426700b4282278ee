// Mistakes that show in the names of the shards that one folder or glob stands for.
#pragma once

#include <functional>
#include <span>
#include <string>
#include <string_view>

namespace headrace {

/// Throws if some names are of training data and others of validation or test data. Messages call
/// the folder or glob `location`.
void check_one_split(std::string_view location, std::span<const std::string> names);

/// Throws if the names count up and skip a number, or stop short of their "-of-" total. A name
/// that the glob would not have selected is not missing.
void check_no_gaps(std::string_view location, std::span<const std::string> names,
                   const std::function<bool(const std::string&)>& is_selected);

}  // namespace headrace
