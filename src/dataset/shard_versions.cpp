#include "dataset/shard_versions.hpp"

#include <algorithm>

namespace headrace::dataset {

ShardVersions::ShardVersions(const Catalog& catalog, const Order& order, std::uint64_t first)
    : catalog_(catalog),
      order_(order),
      first_(first),
      unit_(std::max<std::uint64_t>(1, 4 * KiB / catalog.record_bytes())),
      by_shard_(catalog.shards()) {}

std::unique_ptr<RecordFile> ShardVersions::open(std::size_t shard) {
  std::shared_ptr<storage::SecondRead>& shared = by_shard_[shard];
  if (shared || !catalog_.is_remote(shard)) return catalog_.open(shard, shared);
  auto made = std::make_shared<storage::SecondRead>();
  auto file = catalog_.open(shard, made);
  std::vector<std::uint64_t> offsets;
  for (const RecordFile::Column& column : file->columns()) offsets.push_back(column.extent.offset);
  made->expect([=, this, own = file->store().traits().name](const std::string& name) {
    return name == own ? share_of(shard, offsets) : std::vector{storage::SecondRead::whole};
  });
  shared = std::move(made);
  return file;
}

void ShardVersions::find_share() {
  share_.resize(catalog_.records() / unit_ + 1);
  for (std::uint64_t position = first_; position < order_.size();) {
    auto [record, count] = order_.read_at(position);
    count = std::min(count, order_.size() - position);
    for (std::uint64_t flag = record / unit_; flag * unit_ < record + count; ++flag)
      share_[flag] = true;
    position += count;
  }
}

std::vector<Extent> ShardVersions::share_of(std::size_t shard,
                                            std::span<const std::uint64_t> offsets) {
  const std::lock_guard lock(mutex_);
  if (share_.empty()) find_share();
  const std::uint64_t begin = catalog_.first_record(shard);
  const std::uint64_t end = catalog_.first_record(shard + 1);
  std::vector<Extent> extents;
  for (std::uint64_t record = begin; record < end;) {
    const std::uint64_t first = record;
    const bool is_own = share_[first / unit_];
    while (record < end && share_[record / unit_] == is_own)
      record = std::min(end, (record / unit_ + 1) * unit_);
    for (std::size_t i = 0; is_own && i < offsets.size(); ++i) {
      const Field& field = catalog_.fields()[i];
      extents.push_back({offsets[i] + (first - begin) * field.step_bytes(),
                         (record - first - 1) * field.step_bytes() + field.bytes()});
    }
  }
  return extents;
}

}  // namespace headrace::dataset
