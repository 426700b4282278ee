#include "listed_shard.hpp"

#include <algorithm>

#include "fail.hpp"
#include "objects.hpp"

namespace headrace {

const Shard& ListedShard::open() {
  const std::lock_guard lock(mutex_);
  if (!shard_) shard_ = read();
  return *shard_;
}

bool ListedShard::is_far() {
  const std::lock_guard lock(mutex_);
  return !shard_ && is_url(path_);
}

Shard ListedShard::read() const {
  const bool verifies = verify_ != Verify::never;
  Shard shard(open_listed_file(path_, runtime_), verifies ? Verify::always : Verify::never,
              nullptr);
  const auto is_listed = [&](const Shard::Entry& entry, const Manifest::Part& part) {
    const TensorInfo& whole = manifest_.tensors[part.tensor];
    return entry.info.name == whole.name && entry.info.dtype == whole.dtype &&
           entry.info.shape == part.box.shape;
  };
  if ((verifies && shard.digest != listed_.digest) ||
      !std::ranges::equal(shard.entries, listed_.parts, is_listed)) {
    fail(ErrorKind::checksum,
         "{}: is not the file that the manifest lists; it may be from another checkpoint",
         shard.name());
  }
  return shard;
}

}  // namespace headrace
