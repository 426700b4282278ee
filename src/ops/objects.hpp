// Finding files, where a location may be a URL. An object store has no folders, only names that
// begin alike, and a web server does not even list those.
#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "runtime.hpp"

namespace headrace {

/// As ObjectSpace's, but it throws where there are no listings.
std::vector<ListedObject> objects_in(const std::filesystem::path& folder, ObjectSpace::Reach reach,
                                     const Runtime& runtime);
/// The names in a remote folder. Where it cannot be listed, the first that it has of those that a
/// model usually begins with.
std::vector<std::string> discover_names(const std::filesystem::path& folder,
                                        const Runtime& runtime);

/// These two are for a writer, which need not be allowed to look. They are then false.
bool is_object(const std::filesystem::path& url, const Runtime& runtime);
bool is_folder(const std::filesystem::path& location, const Runtime& runtime);
/// Throws if an object has the URL of a folder that is to be written, as readers would take that.
void refuse_object(const std::filesystem::path& folder, const Runtime& runtime);

/// Null if the location is a folder. A URL must be pinned.
std::unique_ptr<Store> open_unless_folder(const std::filesystem::path& location,
                                          const Runtime& runtime);
/// Null if it is absent, or a server will not say.
std::unique_ptr<Store> open_if_any(const std::filesystem::path& location, const Runtime& runtime);
/// Opens a file that an index or a manifest names; or else its packed form.
std::unique_ptr<Store> open_listed_file(const std::filesystem::path& location,
                                        const Runtime& runtime);
/// Checks a location that a user gave. Pins a URL to one revision, and expands "~" in a path.
std::filesystem::path pinned(const std::filesystem::path& location, const Runtime& runtime);

/// Calls `each` with every number below `count`: side by side where it will wait for a server.
void for_each_file(bool are_remote, std::size_t count,
                   const std::function<void(std::size_t)>& each);

}  // namespace headrace
