#include "dataset/rank_share.hpp"

#include <algorithm>

#include "engine/plan.hpp"
#include "storage/second_read.hpp"

namespace headrace::dataset {

RankShare::RankShare(const Catalog& catalog, Order order, std::uint64_t first)
    : catalog_(catalog),
      order_(std::move(order)),
      first_(first),
      unit_(std::max<std::uint64_t>(1, 4 * KiB / catalog.record_bytes())),
      is_announced_(catalog.shards()) {}

void RankShare::announce(std::size_t shard, const RecordFile& file) {
  storage::SecondRead* const second_read = file.store().second_read();
  if (second_read == nullptr) return;
  const std::lock_guard lock(mutex_);
  if (is_announced_[shard]) return;
  is_announced_[shard] = true;
  std::vector<std::uint64_t> offsets;
  for (const RecordFile::Column& column : file.columns()) offsets.push_back(column.extent.offset);
  second_read->expect([shard, offsets, self = shared_from_this(),
                       own = file.store().traits().name](const std::string& name) {
    return name == own ? self->extents_in(shard, offsets) : std::vector{storage::SecondRead::whole};
  });
}

void RankShare::find_records() {
  is_own_.resize(catalog_.records() / unit_ + 1);
  for (std::uint64_t position = first_; position < order_.size();) {
    auto [record, count] = order_.read_at(position);
    count = std::min(count, order_.size() - position);
    for (std::uint64_t flag = record / unit_; flag * unit_ < record + count; ++flag)
      is_own_[flag] = true;
    position += count;
  }
}

std::vector<Extent> RankShare::extents_in(std::size_t shard,
                                          std::span<const std::uint64_t> offsets) {
  const std::lock_guard lock(mutex_);
  if (is_own_.empty()) find_records();
  const std::uint64_t begin = catalog_.first_record(shard);
  const std::uint64_t end = catalog_.first_record(shard + 1);
  std::vector<Extent> extents;
  for (std::size_t i = 0; i < offsets.size(); ++i) {
    const Field& field = catalog_.fields()[i];
    const std::size_t earlier = extents.size();
    for (std::uint64_t record = begin, next = 0; record < end; record = next) {
      next = std::min(end, (record / unit_ + 1) * unit_);
      if (!is_own_[record / unit_]) continue;
      const std::uint64_t offset = offsets[i] + (record - begin) * field.step_bytes();
      // A transfer reads across a short gap.
      if (extents.size() == earlier || offset > extents.back().end() + engine::max_gap)
        extents.push_back({offset});
      extents.back().size =
          offset + (next - record - 1) * field.step_bytes() + field.bytes() - extents.back().offset;
    }
  }
  return extents;
}

}  // namespace headrace::dataset
