#include "engine/host_copy.hpp"

#include <sys/mman.h>

#include "engine/transfer.hpp"
#include "storage/memory_store.hpp"
#include "util/arithmetic.hpp"

namespace headrace::engine {
namespace {

// A longer copy to a device gains from batching its chunks. The way back has no batches.
constexpr std::uint64_t max_unbatched_bytes = 32 * MiB;

// Page faults cost more than the copy. With this advice, one fault brings in 2 MiB: of new memory,
// or of a mapped file that is not cached. Without it, a cold file is read 128 KiB at a time.
void advise_huge_pages(std::span<std::byte> bytes) {
  const auto skipped = reinterpret_cast<std::uintptr_t>(bytes.data()) % page_size();
  ::madvise(bytes.data() - skipped, bytes.size() + skipped, MADV_HUGEPAGE);
}

}  // namespace

Report copy_with_host(Runtime& runtime, const HostCopy& copy) {
  const device::Piece piece{.target = copy.device_memory.data,
                            .transform = {copy.host.dtype, copy.device_memory.dtype},
                            .count = copy.count};
  const std::span host(copy.host.data, piece.end());
  advise_huge_pages(host);
  storage::MemoryStore store({host});
  ReportBuilder report_builder(ReportBuilder::Clocks::wall_until_idle);
  Transfer transfer(
      runtime.pipeline(copy.device), report_builder,
      {.direction = copy.direction,
       .stream = copy.stream,
       .is_small = copy.direction == Direction::write || host.size() <= max_unbatched_bytes});
  transfer.admit(store);
  transfer.add(store, {&piece, 1}, true);
  transfer.wait();
  return report_builder.report();
}

}  // namespace headrace::engine
