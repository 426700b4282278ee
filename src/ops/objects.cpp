#include "objects.hpp"

#include "fail.hpp"
#include "folder.hpp"
#include "home.hpp"
#include "text.hpp"

namespace headrace {
namespace {

namespace fs = std::filesystem;

// To those who may not list, S3 and many web servers answer "forbidden" for what is not there.
bool may_be_absent(const Error& error) {
  return error.kind() == ErrorKind::not_found || error.system_error() == EACCES;
}

bool unless_absent(const std::function<bool()>& question) {
  try {
    return question();
  } catch (const Error& error) {
    if (!may_be_absent(error)) throw;
    return false;
  }
}

}  // namespace

std::vector<ListedObject> objects_in(const fs::path& folder, ObjectSpace::Reach reach,
                                     const Runtime& runtime) {
  if (auto listed = runtime.objects().list(folder, reach)) return std::move(*listed);
  fail(ErrorKind::argument, "{}: this server does not list folders; name a file", shown(folder));
}

std::vector<std::string> discover_names(const fs::path& folder, const Runtime& runtime) {
  std::exception_ptr refusal;
  try {
    if (const auto listed = runtime.objects().list(folder, ObjectSpace::Reach::children)) {
      std::vector<std::string> names;
      for (const ListedObject& object : *listed) {
        if (!object.name.starts_with('.')) names.push_back(object.name);
      }
      return names;
    }
  } catch (const Error& error) {
    if (error.system_error() != EACCES) throw;
    refusal = std::current_exception();
  }
  const bool is_listable = refusal != nullptr;
  for (const std::string_view name : entry_names) {
    try {
      runtime.open(inside(folder, name));
    } catch (const Error& error) {
      if (!may_be_absent(error)) throw;
      if (!is_listable && name == usual_model_name) refusal = std::current_exception();
      continue;
    }
    return {std::string(name)};
  }
  std::rethrow_exception(refusal);
}

bool is_object(const fs::path& url, const Runtime& runtime) {
  return !file_name_of(url).empty() && open_if_any(url, runtime) != nullptr;
}

bool is_folder(const fs::path& location, const Runtime& runtime) {
  if (std::error_code ignored; !is_url(location)) return fs::is_directory(location, ignored);
  return unless_absent([&] {
    const auto listed = runtime.objects().list(location, ObjectSpace::Reach::children);
    return listed && !listed->empty();
  });
}

void refuse_object(const fs::path& folder, const Runtime& runtime) {
  if (!is_url(folder) || !is_object(folder, runtime)) return;
  throw Error(ErrorKind::storage,
              fmt::format("{}: is an object, and would hide a folder of that name; remove it",
                          shown(folder)),
              EEXIST);
}

std::unique_ptr<Store> open_unless_folder(const fs::path& location, const Runtime& runtime) {
  if (!is_url(location)) return is_folder(location, runtime) ? nullptr : runtime.open(location);
  const std::string name = lower_case(file_name_of(location));
  try {
    return name.empty() ? nullptr : runtime.open(location);
  } catch (const Error& error) {
    if (!may_be_absent(error)) throw;
    const bool is_found =
        name.ends_with(".safetensors") || name.ends_with(packed_extension) ||
                name.ends_with(".json")
            ? error.kind() == ErrorKind::not_found && is_folder(location, runtime)
            : unless_absent([&] { return !discover_names(location, runtime).empty(); });
    if (!is_found) throw;
    return nullptr;
  }
}

std::unique_ptr<Store> open_if_any(const fs::path& location, const Runtime& runtime) {
  try {
    return runtime.open(location);
  } catch (const Error& error) {
    if (is_url(location) ? !may_be_absent(error) : error.kind() != ErrorKind::not_found) throw;
    return nullptr;
  }
}

std::unique_ptr<Store> open_listed_file(const fs::path& location, const Runtime& runtime) {
  try {
    return runtime.open(location);
  } catch (const Error& error) {
    if (!may_be_absent(error)) throw;
    auto packed =
        open_if_any(inside(parent_of(location), packed_name(file_name_of(location))), runtime);
    if (!packed) throw;
    return packed;
  }
}

fs::path pinned(const fs::path& location, const Runtime& runtime) {
  check_location(location);
  return is_url(location) ? fs::path(runtime.objects().pin(location)) : expand_home(location);
}

void for_each_file(bool are_remote, std::size_t count,
                   const std::function<void(std::size_t)>& each) {
  if (are_remote) return side_by_side(count, each);
  for (std::size_t i = 0; i < count; ++i) each(i);
}

}  // namespace headrace
