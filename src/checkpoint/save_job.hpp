// Running a save, either on the calling thread or in the background.
//
// A save turns its tensors into SaveTensors (save_tensor.hpp). A background save first copies them
// into a Snapshot (snapshot.hpp). Background saves take turns in the SaveQueue (save_queue.hpp). A
// blocking save waits for those, but does not join the queue, so other saves may overlap it. Each
// save calls its SaveFunction, which adds files to a Commit (commit.hpp), writes them (writer.hpp)
// and publishes them. save.cpp has the SaveFunctions for models, step_save.cpp that for the steps
// of a run, and bare_save.cpp that for the hook of safetensors. The one in ranks.cpp gets no
// tensors, and only commits the files that many ranks have written. A save to memory needs no
// Commit, and so calls the writer directly.
#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "checkpoint/writer.hpp"
#include "headrace/save.hpp"

namespace headrace::checkpoint {

/// Writes the tensors and commits them. It may run after the call that made it has returned.
using SaveFunction = std::function<void(const std::vector<SaveTensor>&, const WriteContext&)>;

/// Writes a model, as one file or as shards with an index. save.cpp defines it.
SaveFunction model_save_function(const storage::Location& destination, const SaveOptions& options);

/// Saves on this thread, after the background saves that are under way. `destination` is the file
/// or folder that the user named, and must be absolute. `stream` is used instead of the options'
/// stream.
Report run_save(const storage::Location& destination, const std::vector<SaveTensor>& tensors,
                const SaveOptions& options, std::optional<Stream> stream,
                const SaveFunction& write);

/// Takes a snapshot, and saves it on a new thread. It blocks in the cases that
/// `save_async` (headrace/save.hpp) lists.
Save start_save(const storage::Location& destination, std::vector<SaveTensor> tensors,
                const SaveOptions& options, SaveFunction write);

/// The options' metadata, checked, and without Headrace's own entries from an earlier file.
Metadata metadata_to_save(const SaveOptions& options);

}  // namespace headrace::checkpoint
