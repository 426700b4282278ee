#include "headrace/detail/pretrained.hpp"

#include <cerrno>

#include "fail.hpp"
#include "folder.hpp"
#include "manifest.hpp"
#include "names.hpp"
#include "objects.hpp"
#include "shard.hpp"

namespace headrace::detail {
namespace {

namespace fs = std::filesystem;

fs::path configured_weights(const fs::path& folder, const std::string& name,
                            const Runtime& runtime) {
  const fs::path relative = fs::path(name).lexically_normal();
  if (!(is_safetensors_name(name) || is_index_name(name)) || name.find('\0') != std::string::npos ||
      relative.is_absolute() || *relative.begin() == "..") {
    fail(ErrorKind::format,
         "{}: the config's transformers_weights is {}, and must name a safetensors file or an "
         "index inside the folder",
         shown(folder), quote(name));
  }
  const fs::path plain = inside(folder, relative.native());
  const fs::path packed = inside(folder, packed_name(relative));
  return open_if_any(plain, runtime) || !open_if_any(packed, runtime) ? plain : packed;
}

}  // namespace

PretrainedFolder::PretrainedFolder(const fs::path& location, const LoadOptions& options)
    : engine_(engine_or_shared(options.engine)), poll_([progress = options.progress] {
        if (progress) progress(0, 0);
      }) {
  const PollScope scope(poll_);
  folder_ = pinned(location, Runtime::of(engine_));
  if (!open_unless_folder(folder_, Runtime::of(engine_))) return;
  named_file_ = folder_;
  folder_ = parent_of(folder_);
}

std::optional<std::string> PretrainedFolder::read(const std::string& name) const {
  const PollScope scope(poll_);
  const auto store = open_if_any(inside(folder_, name), Runtime::of(engine_));
  return store ? std::optional(read_listing(*store)) : std::nullopt;
}

fs::path PretrainedFolder::weights(const std::optional<std::string>& configured) const {
  if (named_file_) return *named_file_;
  const PollScope scope(poll_);
  if (configured) return configured_weights(folder_, *configured, Runtime::of(engine_));
  for (const fs::path& file : model_files_in(folder_, Runtime::of(engine_))) {
    const std::string name = original_name(file_name_of(file));
    if (name == usual_model_name || name == usual_index_name || name == manifest_name) return file;
  }
  throw Error(ErrorKind::not_found,
              fmt::format("{}: has no {} or {}, packed or not, and pickle files are not supported; "
                          "name any other file itself",
                          shown(folder_), usual_model_name, usual_index_name),
              ENOENT);
}

}  // namespace headrace::detail
