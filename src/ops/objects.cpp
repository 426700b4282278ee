#include "objects.hpp"

#include "fail.hpp"
#include "manifest.hpp"
#include "names.hpp"
#include "text.hpp"

namespace headrace {
namespace {

namespace fs = std::filesystem;

// To those who may not list, S3 and many web servers answer "forbidden" for what is not there.
bool may_be_absent(const Error& error) {
  return error.kind() == ErrorKind::not_found || error.system_error() == EACCES;
}

bool has_anything(const fs::path& folder, const Runtime& runtime) {
  try {
    return !discover_names(folder, runtime).empty();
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
  for (const std::string_view name : {manifest_name, usual_index_name, usual_model_name}) {
    try {
      runtime.open(inside(folder, name));
      return {std::string(name)};
    } catch (const Error& error) {
      if (!may_be_absent(error)) throw;
      if (!is_listable) refusal = std::current_exception();
    }
  }
  std::rethrow_exception(refusal);
}

std::unique_ptr<Store> open_unless_folder(const fs::path& location, const Runtime& runtime) {
  if (std::error_code ignored; !is_url(location)) {
    return fs::is_directory(location, ignored) ? nullptr : runtime.open(location);
  }
  const std::string name = lower_case(file_name_of(location));
  try {
    return name.empty() ? nullptr : runtime.open(location);
  } catch (const Error& error) {
    const bool may_be_folder =
        may_be_absent(error) && !name.ends_with(".safetensors") && !name.ends_with(".json");
    if (!may_be_folder || !has_anything(location, runtime)) throw;
    return nullptr;
  }
}

fs::path pinned(const fs::path& location, const Runtime& runtime) {
  check_location(location);
  return is_url(location) ? fs::path(runtime.objects().pin(location)) : location;
}

void for_each_file(bool are_remote, std::size_t count,
                   const std::function<void(std::size_t)>& each) {
  if (are_remote) return side_by_side(count, each);
  for (std::size_t i = 0; i < count; ++i) each(i);
}

}  // namespace headrace
