// A checkpoint that many ranks write: each saves its own files, and then one rank commits them all.
// headrace.dcp is built on this. The folders may be relative.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "headrace/save.hpp"
#include "storage/location.hpp"

namespace headrace::checkpoint {

/// The names of the ranks' files. Each comes with the index, in the whole tensor, of the first
/// element of each tile that the file holds.
using RankFiles = std::vector<std::pair<std::string, std::map<std::string, Shape>>>;

/// Throws if the folder already holds a checkpoint or a model.
void check_vacant(const storage::Location& folder, const std::optional<Engine>& engine);

/// A new location, at which a rank saves one file of the checkpoint in `folder`.
storage::Location new_rank_file(const storage::Location& folder);

/// Makes those files the folder's checkpoint. Throws unless they cover `tensors` and the folder is
/// vacant.
void commit_ranks(const storage::Location& folder, const RankFiles& files,
                  const std::vector<TensorInfo>& tensors, const SaveOptions& options);

/// The manifest that a location names: the file itself, or the one in that folder. Unset if the
/// location is any other source.
std::optional<storage::Location> find_manifest(const storage::Location& location,
                                               const std::optional<Engine>& engine);

}  // namespace headrace::checkpoint
