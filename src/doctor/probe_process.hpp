// The facts are gathered in a process of their own, since a library, a driver or a mount may hang
// or crash it. Before each step it writes a line with all that it knows, so that is never lost.
#pragma once

#include "facts.hpp"
#include "headrace/detail/doctor.hpp"

namespace headrace::checkup {

/// The descriptor that the lines go to. Libraries may write what they like to the usual ones.
inline constexpr int facts_descriptor = 3;
/// A line that starts so goes on with the kind, the errno and the text of an error in the request.
inline constexpr std::string_view error_mark = "error ";

/// Starts that process and waits for it. Throws if the path or the topology is bad.
Facts gather(const detail::Examination& examination);

}  // namespace headrace::checkup
