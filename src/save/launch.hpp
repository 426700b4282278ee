// Running a save, on this thread or from a snapshot on one of its own.
#pragma once

#include <filesystem>
#include <functional>

#include "headrace/save.hpp"
#include "writer.hpp"

namespace headrace {

/// Writes the tensors and commits them. It may run after the call that made it has returned.
using Publish = std::function<void(const std::vector<Outgoing>&, const WriteContext&)>;

/// `subject` is the path that the user named. `stream` takes the place of the options' own.
Report publish_now(const std::filesystem::path& subject, const std::vector<Outgoing>& tensors,
                   const SaveOptions& options, std::optional<Stream> stream,
                   const Publish& publish);

Save publish_later(const std::filesystem::path& subject, std::vector<Outgoing> tensors,
                   const SaveOptions& options, Publish publish);

/// The options' metadata, checked, and without Headrace's own entries from an earlier file.
Metadata metadata_to_save(const SaveOptions& options);
/// Tells the options' `progress` how far it is.
Poll progress_poll(const SaveOptions& options, const Tally& tally, std::uint64_t total);

}  // namespace headrace
