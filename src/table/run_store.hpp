// RunStore: many short ranges of files, end to end, as one Store. A *run* is one such range. The
// pipeline reads a RunStore as it does a long file, so it needs no piece or copy for each run.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "table/column.hpp"

namespace headrace::table {

/// Runs in the order in which they are to be delivered. A *position* is an offset in their bytes.
class RunList {
 public:
  RunList() = default;
  /// A run for each of these rows of a dense column, with no work for each. `rows` must outlive the
  /// list, and nothing may be appended.
  RunList(const Column& column, Extent first_row, std::span<const std::uint64_t> rows)
      : column_(&column),
        first_row_(first_row),
        rows_(rows),
        bytes_(rows.size() * first_row.size) {}

  void reserve(std::size_t count) { runs_.reserve(count); }
  void append(const Column& column, Extent extent) {
    column_ = runs_.empty() || column_ == &column ? &column : nullptr;
    runs_.push_back({&column, extent, bytes_});
    bytes_ += extent.size;
  }

  struct Run {
    const Column* column = nullptr;
    Extent extent;  ///< In the column's file.
    std::uint64_t position = 0;
  };

  std::size_t size() const { return rows_.size() + runs_.size(); }
  std::uint64_t bytes() const { return bytes_; }
  /// Null if the runs are of several.
  const Column* only_column() const { return column_; }
  Run operator[](std::size_t i) const {
    if (rows_.empty()) return runs_[i];
    const auto [offset, size] = first_row_;
    return {column_, {offset + rows_[i] * size, size}, i * size};
  }
  /// The number of the run that holds a position.
  std::size_t find(std::uint64_t position) const;

 private:
  const Column* column_ = nullptr;
  Extent first_row_;
  std::span<const std::uint64_t> rows_;
  std::vector<Run> runs_;
  std::uint64_t bytes_ = 0;
};

/// It reads each run through the page cache, so its only route is `cached`.
class RunStore final : public storage::Store {
 public:
  /// The list must not be empty.
  explicit RunStore(RunList list);

  const storage::StoreTraits& traits() const override { return traits_; }
  void read(std::uint64_t offset, std::span<std::byte> out) override;
  SharedReason dma_refusal(Direction direction) override;

 private:
  const RunList list_;
  storage::StoreTraits traits_;
};

}  // namespace headrace::table
