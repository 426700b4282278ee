#pragma once

#include <list>
#include <memory>
#include <span>
#include <unordered_map>
#include <vector>

#include "catalog.hpp"

namespace headrace {

/// Keeps the latest shards open, as many as the process's limit on descriptors leaves room for.
class OpenShards {
 public:
  using File = std::shared_ptr<const RecordFile>;

  explicit OpenShards(const Catalog& catalog);

  std::size_t capacity() const { return capacity_; }
  /// A file for each of these, which differ. Remote ones are opened side by side.
  std::vector<File> open(std::span<const std::size_t> shards);

 private:
  using Kept = std::list<std::pair<std::size_t, File>>;

  const Catalog& catalog_;
  const std::size_t capacity_;
  Kept kept_;  // the latest first
  std::unordered_map<std::size_t, Kept::iterator> places_;
};

}  // namespace headrace
