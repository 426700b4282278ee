// Writing the files of `cp`, `pack` and `unpack`, so that no interruption leaves a mix of old and
// new files that loads. docs/formats.md gives the steps.
#pragma once

#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "checkpoint/writer.hpp"
#include "engine/store_copier.hpp"
#include "tools/copy/copy.hpp"
#include "tools/copy/copy_plan.hpp"
#include "util/cancel.hpp"

namespace headrace::tools::copy {

/// Runs one command's copies with the shared engine.
class Copier {
 public:
  /// Writes a file's converted contents into `out`, from its opened source.
  using Convert = std::function<void(const FileCopy&, std::unique_ptr<storage::Store> source,
                                     storage::Store& out)>;

  /// `progress` must outlive the copier. With no `convert`, files are copied byte for byte.
  explicit Copier(const CopyProgress& progress, Convert convert = nullptr);

  /// Writes the files that `plan_files` lists. Each step of a run is committed by itself, the
  /// newest first, and all other files are committed together. `plan_files` is called again if a
  /// save into the source has outdated the plan.
  void run(const std::function<CopyPlan()>& plan_files);

  void copy_bytes(storage::Store& source, storage::Store& out);
  /// Starts the progress of the next file, of which `size` bytes will move.
  void start_progress(std::uint64_t size);

  /// The report is that of the packing if anything was packed, and otherwise that of the copying.
  CopyResult result() const;

  Runtime& runtime = Runtime::of(Engine::shared());
  engine::StoreCopier store_copier{runtime};
  engine::ReportBuilder report_builder;
  const checkpoint::WriteContext context{runtime, report_builder};

 private:
  std::uint64_t moved() const { return store_copier.bytes_read() + report_builder.bytes(); }
  void commit(std::span<const FileCopy> copies, CopyPlan& plan);

  const Convert convert_;
  std::uint64_t moved_before_file_ = 0;
  std::uint64_t file_size_ = 0;
  std::size_t files_ = 0;
  const CancelScope scope_;
};

}  // namespace headrace::tools::copy
