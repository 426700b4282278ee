#include "table/row_transfer.hpp"

#include <algorithm>

#include "model/pieces.hpp"

namespace headrace::table {
namespace {

// A longer run is worth a copy to the device of its own.
constexpr std::uint64_t max_mean_run = 512 * KiB;
// A sample of the page cache costs about as much as reading a run.
constexpr std::size_t runs_per_sample = 16;
constexpr std::size_t max_samples = 32;

Extent extent_of(const device::Piece& piece) {
  return {piece.begin(), piece.end() - piece.begin()};
}

}  // namespace

void RowTransfer::admit(const Column& column) {
  if (admitted_.insert(column.store).second) transfer_.admit(*column.store, column.frames());
  are_plain_ = are_plain_ && column.frames() == nullptr && column.store->remote() == nullptr;
  have_checksums_ = have_checksums_ || (column.shard != nullptr && column.shard->needs_checks());
}

bool RowTransfer::suits_in_order(const RunList& list) const {
  if (list.size() < 2 || list.bytes() / list.size() > max_mean_run ||
      config_.require.value_or(Route::cached) != Route::cached || !are_plain_)
    return false;
  for (std::size_t i = 0; have_checksums_ && i < list.size(); ++i) {
    if (list[i].column->needs_check(list[i].extent)) return false;
  }
  const std::size_t samples = std::min(max_samples, list.size() / runs_per_sample + 2);
  std::size_t cold = 0;
  for (std::size_t sample = 0; sample < samples; ++sample) {
    const RunList::Run run = list[(list.size() - 1) * sample / (samples - 1)];
    storage::PageCache* const cache = run.column->store->page_cache();
    // Waiting for a few runs costs less than sorting and routing them all.
    if (cache != nullptr && !cache->is_cached(run.extent) && ++cold > samples / 16) return false;
  }
  return true;
}

void RowTransfer::add_in_order(RunList list, std::span<const device::Piece> pieces) {
  RunStore& store = run_stores_.emplace_front(std::move(list));
  transfer_.admit(store);
  transfer_.add(store, pieces, config_.is_small);
}

void RowTransfer::add(const Column& column, std::vector<device::Piece> pieces) {
  if (!std::ranges::is_sorted(pieces, {}, &device::Piece::begin))
    std::ranges::sort(pieces, {}, &device::Piece::begin);
  for (std::vector<device::Piece>& list : model::split_overlapping(std::move(pieces))) {
    const auto unchecked = std::ranges::stable_partition(
        list, [&](const device::Piece& piece) { return column.needs_check(extent_of(piece)); });
    add_sorted(column, unchecked);
    const std::span checked(list.begin(), unchecked.begin());
    if (checked.empty()) continue;
    for (const device::Piece& piece : checked) {
      if (column.verified != nullptr) checked_.emplace_back(column.verified, extent_of(piece));
    }
    std::vector<device::Piece> whole_blocks;
    verifiers_
        .emplace_front(*column.shard, column.entry, column.shard->entries[column.entry].info.name)
        .append(whole_blocks, checked);
    add_sorted(column, whole_blocks);
  }
}

// Adds the pieces in batches, so that the first ones move while the later ones are planned.
void RowTransfer::add_sorted(const Column& column, std::span<const device::Piece> pieces) {
  constexpr std::size_t batch = 1024;
  for (std::size_t first = 0; first < pieces.size(); first += batch) {
    if (first > 0) check_cancelled();
    transfer_.add(*column.store, pieces.subspan(first, std::min(batch, pieces.size() - first)));
  }
}

void RowTransfer::wait() {
  transfer_.wait();
  for (const model::ChecksumVerifier& verifier : verifiers_) verifier.check_complete();
  for (const auto& [verified, range] : checked_) verified->add(range);
}

}  // namespace headrace::table
