#include "headrace/detail/objects.hpp"
#include "reporting.hpp"

namespace headrace::cli {

void run_copy(const Arguments& arguments) {
  run_copying(arguments, "Copying", "Copied", [&](const detail::Progress& progress) {
    return detail::copy(arguments.path, arguments.destination, progress);
  });
}

}  // namespace headrace::cli
