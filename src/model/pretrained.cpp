#include "model/pretrained.hpp"

#include <algorithm>
#include <cerrno>

#include "engine/runtime.hpp"
#include "model/folder.hpp"
#include "model/shard.hpp"
#include "util/error.hpp"

namespace headrace::model {

PretrainedFolder::PretrainedFolder(const storage::Location& location, Engine engine)
    : engine_(std::move(engine)), folder_(storage().resolve(location)) {
  if (!open_unless_folder(folder_, storage())) return;
  named_file_ = folder_;
  folder_ = folder_.parent();
}

storage::Backend& PretrainedFolder::storage() const { return Runtime::of(engine_).storage(); }

std::optional<std::string> PretrainedFolder::read(const std::string& name) const {
  const auto store = storage().open_if_exists(folder_ / name);
  return store ? std::optional(read_listing(*store)) : std::nullopt;
}

storage::Location PretrainedFolder::weights(const std::optional<std::string>& configured) const {
  if (named_file_) return *named_file_;
  if (configured) return configured_weights(*configured);
  for (const storage::Location& file : model_files_in(folder_, storage())) {
    const std::string name = format::original_name(file.name());
    if (std::ranges::count(entry_names, name) > 0 || name.starts_with("pytorch_model.bin"))
      return file;
  }
  throw Error(ErrorKind::not_found,
              fmt::format("{}: has no {} or {}, packed or not, and no pytorch_model.bin; "
                          "name any other file itself",
                          folder_.redacted(), format::usual_model_name, format::usual_index_name),
              ENOENT);
}

storage::Location PretrainedFolder::configured_weights(const std::string& name) const {
  const auto relative = std::filesystem::path(name).lexically_normal();
  // The index of a variant is named like "model.safetensors.index.fp16.json".
  const bool is_index = name.find(".safetensors.index.") != std::string::npos;
  if (!(format::is_safetensors_name(name) || is_index) || name.find('\0') != std::string::npos ||
      relative.is_absolute() || *relative.begin() == "..") {
    fail(ErrorKind::format,
         "{}: the config's transformers_weights is {}, and must name a safetensors file or an "
         "index inside the folder",
         folder_.redacted(), quote(name));
  }
  storage::Location plain = folder_ / relative.native();
  storage::Location packed = folder_ / format::packed_name(relative);
  if (storage().open_if_exists(plain)) return plain;
  if (storage().open_if_exists(packed)) return packed;
  throw Error(ErrorKind::not_found, fmt::format("{}: does not exist", plain.redacted()), ENOENT);
}

}  // namespace headrace::model
