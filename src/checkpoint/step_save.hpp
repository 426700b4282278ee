// Saving a step of a run, from one process or from all the ranks of a group.
//
// Rank 0 holds the Commit. It tells each rank where to write, and once all have written, it reads
// their headers and publishes the manifest. All of that happens on the saves' background threads.
#pragma once

#include "checkpoint/overlap.hpp"
#include "checkpoint/rank_group.hpp"
#include "checkpoint/run.hpp"

namespace headrace::checkpoint {

struct StepRequest {
  std::uint64_t number = 0;
  std::optional<double> metric;
  RankGroup ranks;
  /// For the headers of this rank's files. ranks.hpp says how it places tiles.
  Metadata file_metadata;
  /// "JOB RANK", for a rank of a job that saves without its group. Such a save does not replace the
  /// step of another rank of that job.
  std::string saver;
  OverlapRequest overlap;
};

/// Checkpoints::save. The manifest gets the options' metadata from rank 0.
Save start_step_save(const Run& run, const StepRequest& step,
                     const std::map<std::string, Tensor>& tensors, const SaveOptions& options);

}  // namespace headrace::checkpoint
