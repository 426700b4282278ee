// Copying files and folders between drives and servers.
#include "copier.hpp"

namespace headrace::detail {

Copied copy(const std::filesystem::path& source, const std::filesystem::path& destination,
            const Progress& progress) {
  Copier copier(progress);
  copier.run([&] { return plan_copy(source, destination, copier.runtime); });
  return copier.result();
}

}  // namespace headrace::detail
