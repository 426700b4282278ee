#include "table/run_store.hpp"

#include <fcntl.h>
#include <sys/sysmacros.h>
#include <sys/uio.h>

#include <algorithm>
#include <array>

#include "storage/local/file_io.hpp"
#include "storage/local/page_cache.hpp"
#include "util/error.hpp"
#include "util/fork.hpp"

namespace headrace::table {
namespace {

// Copies short runs of mapped files, many with one system call. The kernel reads the mapping, so a
// truncated file raises no SIGBUS.
class MappedRuns {
 public:
  bool is_full() const { return count_ == sources_.size(); }

  // Each run's `target` must follow the previous one's.
  void add(const Column& column, std::uint64_t offset, std::span<std::byte> target) {
    if (count_ == 0) target_ = target.first(0);
    column_ = &column;
    target_ = {target_.data(), target_.size() + target.size()};
    std::byte* const source = &column.mapping[offset];
    sources_[count_++] = {source, target.size()};
    // The kernel would wait for each cache miss in turn. A prefetch never faults.
    for (std::size_t at = 0; at < std::min(target.size(), prefetched_bytes); at += 64)
      __builtin_prefetch(source + at, 0, 2);
  }

  bool holds_other_than(const Column& column) const { return count_ > 0 && column_ != &column; }

  void flush() {
    const auto sources = std::span(sources_).first(std::exchange(count_, 0));
    if (sources.empty()) return;
    const iovec to{target_.data(), target_.size()};
    const ssize_t copied =
        ::process_vm_writev(::gettid(), sources.data(), sources.size(), &to, 1, 0);
    // Where a file was cut short, the rest of its last page is copied as zeros.
    if (std::cmp_equal(copied, target_.size()) &&
        column_->store->current_size() >= column_->mapping.size())
      return;
    for (const auto& [start, size] : sources) {
      const auto offset = static_cast<std::byte*>(start) - column_->mapping.data();
      column_->store->read(static_cast<std::uint64_t>(offset), target_.first(size));
      target_ = target_.subspan(size);
    }
  }

 private:
  static constexpr std::size_t prefetched_bytes = 256;

  std::array<iovec, 256> sources_{};
  std::size_t count_ = 0;
  const Column* column_ = nullptr;
  std::span<std::byte> target_;
};

// Threads that read through one descriptor contend for its reference count, so a thread with many
// runs to read opens its own. That is cheap only on a local drive.
Descriptor own_descriptor(const storage::StoreTraits& file) {
  if (file.descriptor < 0 || (major(file.drive) == 0 && !file.in_memory)) return Descriptor();
  Descriptor own(
      ::open(fmt::format("/proc/self/fd/{}", file.descriptor).c_str(), O_RDONLY | O_CLOEXEC));
  if (own) storage::local::stop_read_ahead(own.get());
  return own;
}

}  // namespace

std::size_t RunList::find(std::uint64_t position) const {
  if (!rows_.empty()) return position / first_row_.size;
  const auto next = std::ranges::upper_bound(runs_, position, {}, &Run::position);
  return static_cast<std::size_t>(next - runs_.begin()) - 1;
}

RunStore::RunStore(RunList list)
    : list_(std::move(list)), traits_(list_[0].column->store->traits()) {
  traits_.size = list_.bytes();
  traits_.descriptor = -1;
}

void RunStore::read(std::uint64_t offset, std::span<std::byte> out) {
  constexpr std::uint64_t min_runs_for_descriptor = 100;
  const Column* const only = list_.only_column();
  const bool has_many = out.size() / min_runs_for_descriptor >= list_.bytes() / list_.size();
  const Descriptor own = only != nullptr && has_many && only->mapping.empty()
                             ? own_descriptor(only->store->traits())
                             : Descriptor();
  MappedRuns mapped;
  for (std::size_t i = list_.find(offset); !out.empty();) {
    auto [column, extent, position] = list_[i++];
    const std::uint64_t skipped = offset - position;
    // Neighbours share a read.
    for (; extent.size - skipped < out.size() && list_[i].column == column &&
           list_[i].extent.offset == extent.end();
         ++i)
      extent.size += list_[i].extent.size;
    const std::uint64_t from = extent.offset + skipped;
    const auto target = out.first(std::min(extent.size - skipped, out.size()));
    if (mapped.is_full() || mapped.holds_other_than(*column)) mapped.flush();
    if (!column->mapping.empty()) {
      mapped.add(*column, from, target);
    } else if (!own || storage::local::pread_all(own, from, target) != 0) {
      column->store->read(from, target);
    }
    offset += target.size();
    out = out.subspan(target.size());
  }
  mapped.flush();
}

SharedReason RunStore::dma_refusal(Direction /*direction*/) {
  return made_once([] {
    return share(
        Reason{"in_page_cache", "Some ranges are in the page cache, which is faster.", ""});
  });
}

}  // namespace headrace::table
