#pragma once

#include <filesystem>
#include <vector>

namespace headrace {

/// The files that stand for the model in a folder: its index, or else all its safetensors files.
/// A repository's folder in the Hugging Face cache stands for its main snapshot.
std::vector<std::filesystem::path> model_files_in(const std::filesystem::path& folder);

}  // namespace headrace
