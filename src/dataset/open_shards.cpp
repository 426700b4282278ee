#include "open_shards.hpp"

#include <algorithm>

#include "descriptors.hpp"
#include "objects.hpp"

namespace headrace {
namespace {

std::size_t most_open() {
  return std::clamp<std::size_t>(descriptors_for(Quota::dataset_shards), 4, 4096);
}

}  // namespace

OpenShards::OpenShards(const Catalog& catalog) : catalog_(catalog), capacity_(most_open()) {}

std::vector<OpenShards::File> OpenShards::open(std::span<const std::size_t> shards) {
  std::vector<File> files(shards.size());
  std::vector<std::size_t> absent;
  for (std::size_t i = 0; i < shards.size(); ++i) {
    if (const auto place = places_.find(shards[i]); place != places_.end()) {
      kept_.splice(kept_.begin(), kept_, place->second);
      files[i] = place->second->second;
    } else {
      absent.push_back(i);
    }
  }
  while (!kept_.empty() && kept_.size() + absent.size() > capacity_) {
    places_.erase(kept_.back().first);
    kept_.pop_back();
  }
  for_each_file(catalog_.is_remote() && absent.size() > 1, absent.size(),
                [&](std::size_t n) { files[absent[n]] = catalog_.open(shards[absent[n]]); });
  for (const std::size_t i : absent)
    places_[shards[i]] = kept_.emplace(kept_.begin(), shards[i], files[i]);
  return files;
}

}  // namespace headrace
