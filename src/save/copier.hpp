// What the jobs that turn files into other files share.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "headrace/detail/objects.hpp"
#include "relay.hpp"
#include "writer.hpp"

namespace headrace {

/// Throws unless a name that a server chose stays within a folder.
void check_confined(const std::string& name, const std::filesystem::path& source);

enum class HiddenFolders : std::uint8_t { taken, left_out };

/// Of all files below a folder, with indexes and manifests last. A destination that lies below it
/// is left out. Throws if there is none.
std::vector<std::string> names_to_copy(const std::filesystem::path& folder,
                                       const std::filesystem::path& destination,
                                       HiddenFolders hidden, const Runtime& runtime);

/// Writes files with the shared engine, each so that it appears whole or not at all.
class Copier {
 public:
  /// The progress must outlive it.
  explicit Copier(const detail::Progress& progress);

  /// `fill` moves `size` bytes, through the relay or with the context.
  void write(const std::filesystem::path& destination, std::uint64_t size,
             const std::function<void(Store&)>& fill);
  void copy(Store& source, const std::filesystem::path& destination);

  /// With the tally's report if that has counted bytes, and else the relay's.
  detail::Copied result() const;

  Runtime& runtime = Runtime::of(Engine::shared());
  Relay relay{runtime};
  Tally tally;
  const WriteContext context;

 private:
  std::uint64_t moved() const { return relay.bytes_read() + tally.bytes(); }

  std::uint64_t before_ = 0;
  std::uint64_t size_ = 0;
  std::size_t files_ = 0;
  const PollScope scope_{context.poll};
};

}  // namespace headrace
