#include "storage/revisions.hpp"

#include <map>

#include "storage/hub/hub.hpp"

namespace headrace::storage {

std::vector<Location> resolve_together(std::vector<Location> locations, Backend& storage) {
  std::map<std::string, std::string> commits;
  for (Location& location : locations) {
    if (location.is_local() || location.url().scheme != &hub::hub_scheme) continue;
    const hub::HubAddress address(location);
    std::string& commit = commits[address.api_path("revision")];
    if (commit.empty()) commit = hub::HubAddress(storage.resolve(location)).revision;
    location = address.at(commit);
  }
  return locations;
}

}  // namespace headrace::storage
