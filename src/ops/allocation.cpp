#include "allocation.hpp"

#include "fail.hpp"

namespace headrace {

Allocated allocate_tensors(std::span<const TensorInfo> wanted, Allocator* allocator,
                           Device& device) {
  std::vector<Region> regions;
  if (allocator != nullptr) regions = allocator->allocate(wanted);
  Allocated made{{}, !regions.empty()};
  if (!made.is_lent) {
    for (const TensorInfo& tensor : wanted) regions.push_back(device.allocate(tensor.bytes()));
  }
  made.tensors.reserve(wanted.size());
  for (std::size_t i = 0; i < wanted.size(); ++i) {
    const std::uint64_t bytes = wanted[i].bytes();
    if (i >= regions.size() || regions[i].size < bytes ||
        (regions[i].data == nullptr && bytes > 0) || regions[i].device != device.traits().id) {
      fail(ErrorKind::argument, "the allocator gave tensor {} no region of {} bytes on {}",
           quote(wanted[i].name), bytes, to_string(device.traits().id));
    }
    made.tensors.push_back({wanted[i].dtype, wanted[i].shape, std::move(regions[i]), {}, 0});
  }
  return made;
}

}  // namespace headrace
