#include "table/stored_rows.hpp"

#include <algorithm>
#include <numeric>

#include "engine/runtime.hpp"
#include "model/pieces.hpp"
#include "node/system.hpp"
#include "storage/local/file_version.hpp"
#include "storage/local/page_cache.hpp"

namespace headrace::table {
namespace {

// A longer index is moved in rounds, which bounds the memory that planning takes.
constexpr std::size_t max_round_rows = 1U << 19U;
constexpr std::uint64_t max_small_bytes = 32 * MiB;
// A strided row with runs this long becomes plain copies, which are faster than a strided kernel.
constexpr std::uint64_t min_own_run = 16 * KiB;

// Reading a row costs a system call, unless the row is copied from a mapping. That is worth the
// mapping's page faults for short rows, and for longer ones if the table serves many gathers. The
// mapping's page tables are never reclaimed, so the file must not be larger than memory.
Mapping mapping_for(storage::Store& store, std::uint64_t row_bytes, bool is_reused) {
  const storage::StoreTraits& file = store.traits();
  if (row_bytes > (is_reused ? 8 * KiB : KiB) || file.descriptor < 0 || file.maps_stale_copy ||
      (is_reused && file.size > node::available_ram()))
    return {};
  // On tmpfs, reading a hole through a mapping allocates memory.
  const struct stat status = storage::local::status_of_open_file(file);
  if (status.st_blocks * 512 < status.st_size) return {};
  return storage::local::advised_view(file.descriptor, {0, file.size}, {MADV_RANDOM});
}

bool is_dense_row(const RowMemory& memory) {
  const auto pieces = memory.subrange(0, 1).pieces_from(memory.row.dtype);
  return pieces.size() == 1 && pieces[0].is_copy();
}

// Copies rows within one device's memory. Each piece's `origin` is the address to copy to.
void copy_repeats(device::Device& device, std::vector<device::Piece> repeats, Stream stream) {
  if (repeats.empty()) return;
  std::ranges::sort(repeats, {}, &device::Piece::origin);
  const std::uint64_t begin = repeats.front().origin;
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  const std::span bytes(reinterpret_cast<std::byte*>(begin), repeats.back().end() - begin);
  const bool is_host = device.traits().id.is_host();
  const device::Capture capture{{bytes, begin, false, !is_host}, std::move(repeats)};
  if (const auto fence = device.capture({&capture, 1}, is_host ? nullptr : stream)) fence->wait();
}

}  // namespace

StoredRows::StoredRows(const model::ModelReader& model, std::size_t tensor, storage::Store* store,
                       bool is_reused)
    : model_(model), tensor_(tensor) {
  if (info().bytes() == 0) return;
  row_bytes_ = info().bytes() / info().shape[0];
  for (const model::ModelReader::Place& place : model.places(tensor)) {
    const model::Shard& shard = place.shard();
    const model::Shard::Entry& entry = shard.entries[place.entry];
    if (entry.info.bytes() == 0) continue;
    const std::uint64_t rows = entry.info.shape[0];
    Tile& tile = tiles_.emplace_back(
        Tile{&place, place.box != nullptr ? place.box->corner[0] : 0, rows, entry.extent.offset,
             entry.strides.empty() ? entry.extent.size / rows : entry.strides[0],
             make_verified_blocks(shard, place.entry)});
    storage::Store& own = store != nullptr ? *store : *shard.store;
    if (!shard.frames) tile.mapping = mapping_for(own, row_bytes_, is_reused);
    tile.column = {&own, &shard, place.entry, tile.verified.get(), tile.mapping.bytes()};
    has_dense_rows_ = has_dense_rows_ && entry.strides.empty() && tile.stride == row_bytes_;
  }
  std::ranges::sort(tiles_, {}, &Tile::first_row);
}

void StoredRows::move(Direction direction, std::span<const std::uint64_t> index,
                      const RowMemory& memory, std::optional<Stream> stream) const {
  const bool is_small = index.size() * row_bytes_ <= max_small_bytes;
  const engine::TransferConfig config{.direction = direction,
                                      .require = model_.options().require,
                                      .stream = stream,
                                      .is_small = is_small,
                                      .is_urgent = is_small && direction == Direction::read};
  for (std::size_t first = 0; first < index.size() && row_bytes_ > 0; first += max_round_rows) {
    const std::size_t count = std::min(max_round_rows, index.size() - first);
    move_some(config, index.subspan(first, count), memory.subrange(first, count));
  }
}

RunList StoredRows::runs_of(std::span<const std::uint64_t> index) const {
  if (tiles_.size() == 1) return {tiles_[0].column, {tiles_[0].offset, row_bytes_}, index};
  RunList list;
  list.reserve(index.size());
  for (const std::uint64_t row : index) {
    const Tile& tile = std::ranges::upper_bound(tiles_, row, {}, &Tile::first_row)[-1];
    list.append(tile.column, {tile.offset + (row - tile.first_row) * row_bytes_, row_bytes_});
  }
  return list;
}

void StoredRows::move_some(const engine::TransferConfig& config,
                           std::span<const std::uint64_t> index, const RowMemory& memory) const {
  engine::Pipeline& pipeline = model_.runtime().pipeline(memory.row.memory.device);
  RowTransfer transfer(pipeline, model_.report_builder(), config);
  for (const Tile& tile : tiles_) transfer.admit(tile.column);
  const bool reads = config.direction == Direction::read;
  if (reads && has_dense_rows_) {
    if (RunList list = runs_of(index); transfer.suits_in_order(list)) {
      transfer.add_in_order(std::move(list), memory.pieces_from(info().dtype));
      return transfer.wait();
    }
  }

  std::vector<Move> moves;
  moves.reserve(index.size());
  for (const auto& [first, count, stride] : memory.spans) {
    for (std::int64_t i = 0; std::cmp_less(i, count); ++i)
      moves.push_back({index[moves.size()], first + i * stride});
  }
  // Of the moves of one row, the last comes first. Only that one touches the file.
  std::ranges::reverse(moves);
  std::ranges::stable_sort(moves, {}, &Move::row);
  std::vector<device::Piece> repeats;
  if (!reads || is_dense_row(memory)) {
    const std::uint64_t bytes = memory.row_bytes();
    std::size_t kept = 0;
    for (const Move& move : std::span(moves).subspan(1)) {
      if (move.row != moves[kept].row) {
        moves[++kept] = move;
      } else if (reads) {
        repeats.push_back(
            {reinterpret_cast<std::uintptr_t>(move.address), moves[kept].address, {}, 0, bytes});
      }
    }
    moves.resize(kept + 1);
  }
  for (const Tile& tile : tiles_) {
    const auto first = std::ranges::lower_bound(moves, tile.first_row, {}, &Move::row);
    const auto end = std::ranges::lower_bound(moves, tile.first_row + tile.rows, {}, &Move::row);
    if (first != end) transfer.add(tile.column, pieces_of(tile, {first, end}, memory));
  }
  transfer.wait();
  copy_repeats(pipeline.device(), std::move(repeats), config.stream.value_or(nullptr));
}

// Plans the first move, and shifts its pieces for the others.
std::vector<device::Piece> StoredRows::pieces_of(const Tile& tile, std::span<const Move> moves,
                                                 const RowMemory& memory) const {
  model::Subtensor first_row{tensor_};
  first_row.expand_ranges(memory.row.shape);
  first_row.ranges[0].start = moves[0].row;
  Tensor target = memory.row;
  target.memory.data = moves[0].address;
  std::vector<device::Piece> boxes;
  model::append_pieces(boxes, info(), first_row, *tile.place, target);
  std::vector<device::Piece> pattern;
  for (const device::Piece& box : boxes) {
    const auto keep = [&](device::Piece piece) { pattern.push_back(std::move(piece)); };
    run_length(box) * box.transform.source_width() < min_own_run ? keep(box)
                                                                 : for_each_run(box, keep);
  }

  const bool can_join = pattern.size() == 1 && !pattern[0].transform.layout;
  std::vector<device::Piece> pieces;
  pieces.reserve(moves.size() * pattern.size());
  for (const Move& move : moves) {
    for (device::Piece piece : pattern) {
      piece.origin += (move.row - moves[0].row) * tile.stride;
      piece.target += move.address - moves[0].address;
      if (can_join && !pieces.empty() && pieces.back().end() == piece.origin &&
          pieces.back().target + pieces.back().bytes() == piece.target) {
        pieces.back().count += piece.count;
      } else {
        pieces.push_back(std::move(piece));
      }
    }
  }
  return pieces;
}

}  // namespace headrace::table
