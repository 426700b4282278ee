// StoredRows: the rows of one tensor of a model, and the blocking calls that move them.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "model/model_reader.hpp"
#include "table/row_memory.hpp"
#include "table/row_transfer.hpp"

namespace headrace::table {

/// Thread-safe.
class StoredRows {
 public:
  /// The model must outlive this. So must `store`, which if set replaces the tensor's one file.
  /// `is_reused` says that many calls are likely.
  StoredRows(const model::ModelReader& model, std::size_t tensor, storage::Store* store,
             bool is_reused);

  const TensorInfo& info() const { return model_.tensors()[tensor_]; }

  /// Moves row `index[i]`, which must exist, to or from place `i` of `memory`. No byte moves before
  /// the work queued on `stream` has ended.
  void move(Direction direction, std::span<const std::uint64_t> index, const RowMemory& memory,
            std::optional<Stream> stream) const;

 private:
  // The part of the tensor that one file holds.
  struct Tile {
    const model::ModelReader::Place* place = nullptr;
    std::uint64_t first_row = 0;
    std::uint64_t rows = 0;
    std::uint64_t offset = 0;  // of its first row in the file
    std::uint64_t stride = 0;  // in bytes, from one row to the next
    std::unique_ptr<VerifiedBlocks> verified;
    Mapping mapping;
    Column column;
  };
  // A row, and its place in memory.
  struct Move {
    std::uint64_t row = 0;
    std::byte* address = nullptr;
  };

  void move_some(const engine::TransferConfig& config, std::span<const std::uint64_t> index,
                 const RowMemory& memory) const;
  RunList runs_of(std::span<const std::uint64_t> index) const;
  std::vector<device::Piece> pieces_of(const Tile& tile, std::span<const Move> moves,
                                       const RowMemory& memory) const;

  const model::ModelReader& model_;
  const std::size_t tensor_;
  std::uint64_t row_bytes_ = 0;
  std::vector<Tile> tiles_;     // by their first rows
  bool has_dense_rows_ = true;  // each row is one run of one file
};

}  // namespace headrace::table
