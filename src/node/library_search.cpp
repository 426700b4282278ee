#include "node/library_search.hpp"

#include <glob.h>
#include <link.h>

#include <cstdlib>
#include <sstream>
#include <string>

namespace headrace::node {
namespace {

namespace fs = std::filesystem;
using Paths = std::vector<fs::path>;
using Names = std::span<const std::string_view>;

Paths loaded_libraries() {
  Paths paths;
  dl_iterate_phdr(
      [](dl_phdr_info* library, std::size_t, void* found) {
        static_cast<Paths*>(found)->emplace_back(library->dlpi_name);
        return 0;
      },
      &paths);
  return paths;
}

void add_matches(Paths& folders, const fs::path& pattern) {
  glob_t matches{};
  if (glob(pattern.c_str(), 0, nullptr, &matches) == 0) {
    folders.insert(folders.end(), matches.gl_pathv, matches.gl_pathv + matches.gl_pathc);
  }
  globfree(&matches);
}

Paths listed_in(const char* variable) {
  const char* value = std::getenv(variable);
  std::istringstream list(value == nullptr ? "" : value);
  Paths paths;
  for (std::string path; std::getline(list, path, ':');) {
    if (!path.empty()) paths.emplace_back(path);
  }
  return paths;
}

void add_python_packages(Paths& folders, Paths loaded, Names packages) {
  std::error_code ignored;
  const fs::path program = loaded.emplace_back(fs::read_symlink("/proc/self/exe", ignored));
  Paths sites = listed_in("PYTHONPATH");
  for (const fs::path& file : loaded) {
    const std::size_t at = file.native().find("-packages/");
    if (at != std::string::npos) sites.emplace_back(file.native().substr(0, at) + "-packages");
  }
  const fs::path prefix = program.parent_path().parent_path();
  add_matches(sites, prefix / "lib/python3*/*-packages");
  for (const fs::path& site : sites) {
    for (const std::string_view package : packages) folders.push_back(site / "nvidia" / package);
  }
  folders.push_back(prefix / "lib");
}

}  // namespace

Paths library_candidates(Names names, Names package_folders) {
  const Paths loaded = loaded_libraries();
  Paths files;
  const std::string_view stem = names[0].substr(0, names[0].rfind('.'));
  for (const fs::path& library : loaded) {
    if (library.filename().native().starts_with(stem)) files.push_back(library);
  }
  Paths folders = listed_in("LD_LIBRARY_PATH");
  add_python_packages(folders, loaded, package_folders);
  for (const auto* variable : {"CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX"}) {
    for (const fs::path& home : listed_in(variable)) {
      folders.insert(folders.end(), {home / "lib64", home / "lib"});
    }
  }
  for (const auto* pattern : {"/usr/local/cuda*/lib64", "/usr/lib/*-linux-gnu", "/usr/lib64"}) {
    add_matches(folders, pattern);
  }
  for (const fs::path& folder : folders) {
    for (const std::string_view name : names) files.push_back(folder / name);
  }
  std::erase_if(files, [](const fs::path& file) {
    std::error_code ignored;
    return !fs::exists(file, ignored);
  });
  return files;
}

std::optional<std::string> bind_library(std::span<const fs::path> candidates,
                                        const std::function<bool(void*)>& bind) {
  std::string causes;
  for (const fs::path& path : candidates) {
    void* library = dlopen(fs::absolute(path).c_str(), RTLD_LAZY | RTLD_LOCAL);
    if (library != nullptr && bind(library)) return std::nullopt;
    causes += " (";
    causes += library == nullptr ? dlerror() : path.string() + " is of another version";
    causes += ')';
  }
  return causes;
}

}  // namespace headrace::node
