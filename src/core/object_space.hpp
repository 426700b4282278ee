#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "store.hpp"

namespace headrace {

struct ListedObject {
  std::string name;  ///< From the folder that was listed.
  double age = 0;    ///< In seconds, by the server's clock.
};

/// What URLs name. Any thread may call it. Each call waits for a server, and answers the thread's
/// PollScope.
class ObjectSpace {
 public:
  enum class Reach : std::uint8_t {
    children,  ///< The objects and the folders in a folder.
    all,       ///< The objects in it and below it.
  };

  virtual ~ObjectSpace() = default;

  /// To read, it keeps to the version that it finds. A draft takes its size from its first
  /// `reserve`, must have each byte written once, and comes into being whole at `sync`.
  virtual std::unique_ptr<Store> open(const std::string& url, Opening opening) = 0;
  /// The URL with a commit in place of a branch or a tag, so that files found from it belong
  /// together. Any other is as it was.
  virtual std::string pin(const std::string& url) = 0;
  /// Sorted by name. Unset where the server has no listings.
  virtual std::optional<std::vector<ListedObject>> list(const std::string& folder, Reach reach) = 0;
  /// The object need not exist.
  virtual void remove(const std::string& url) = 0;
};

}  // namespace headrace
