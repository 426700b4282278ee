// Writing the files of `cp`, `pack` and `unpack`, so that no interruption leaves a mix of old and
// new files that loads. docs/formats.md gives the steps.
#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "errands.hpp"
#include "headrace/detail/objects.hpp"
#include "relay.hpp"

namespace headrace {

/// Runs one command's copies with the shared engine.
class Copier {
 public:
  /// Writes the errand's destination into `out`, from its opened source.
  using Convert = std::function<void(const FileErrand&, std::unique_ptr<Store> source, Store& out)>;

  /// `progress` must outlive the copier. With no `convert`, files are copied byte for byte.
  explicit Copier(const detail::Progress& progress, Convert convert = nullptr);

  /// Writes the files that `make_plan` lists. Each step of a run is committed by itself, the newest
  /// first, and all other files are committed together. `make_plan` is called again if a save into
  /// the source has outdated the plan.
  void run(const std::function<CopyPlan()>& make_plan);

  void copy_bytes(Store& source, Store& out);
  /// Starts the progress of the next file, of which `size` bytes will move.
  void start_progress(std::uint64_t size);

  /// The report is the tally's if that has counted bytes, and otherwise the relay's.
  detail::Copied result() const;

  Runtime& runtime = Runtime::of(Engine::shared());
  Relay relay{runtime};
  Tally tally;
  const WriteContext context;

 private:
  std::uint64_t moved() const { return relay.bytes_read() + tally.bytes(); }
  void commit(std::span<const FileErrand> errands, CopyPlan& plan);

  const Convert convert_;
  std::uint64_t before_ = 0;
  std::uint64_t size_ = 0;
  std::size_t files_ = 0;
  const PollScope scope_{context.poll};
};

}  // namespace headrace
