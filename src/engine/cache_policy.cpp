#include "engine/cache_policy.hpp"

#include <algorithm>

#include "util/error.hpp"
#include "util/text.hpp"

namespace headrace::engine {
namespace {

// Pieces within this many bytes of huge pages are quick to read in any way.
constexpr std::uint64_t max_small_coverage = 16 * MiB;
constexpr std::uint64_t drive_sample_size = 16 * MiB;
// A job fills the page cache up to this size on any drive. A sample would cost more than it saves.
constexpr std::uint64_t min_sampled_job = 8 * drive_sample_size;
// A thread that fills the page cache waits for its read and then copies the bytes, where one that
// bypasses the cache only queues reads. These are the bytes a second that each such thread keeps up
// with, and that all of them together do.
constexpr double fill_rate_per_thread = 0.6e9;
constexpr double max_fill_rate = 8e9;

// The bytes a second of one read past the page cache, near `offset`. The kernel splits a read this
// large into enough requests to keep a drive or an array busy. 0 if the read is not possible.
double sample_drive(storage::Store& store, std::uint64_t offset) {
  const storage::StoreTraits& file = store.traits();
  const std::uint64_t size = align_down(std::min(drive_sample_size, file.size), file.alignment);
  const Extent sample{align_down(std::min(offset, file.size - size), file.alignment), size};
  const device::StagingMemory memory(size, std::nullopt);
  if (memory.bytes().empty() || (store.remote() != nullptr && !store.remote()->is_local(sample)))
    return 0;
  // Faulting the pages in takes as long as a fast drive's read, so it is not timed.
  for (std::uint64_t at = 0; at < size; at += page_size()) memory.bytes()[at] = {};
  const auto start = Clock::now();
  try {
    store.require_local().page_cache()->bypass(
        {Direction::read, sample.offset, memory.bytes(), size});
  } catch (const Error&) {
    return 0;  // if the job needs those bytes, its own read reports the error
  }
  return static_cast<double>(size) / in_seconds(Clock::now() - start);
}

}  // namespace

bool fits_page_cache(std::uint64_t bytes) { return bytes <= node::available_ram() / 2; }

CachePolicy::CachePolicy(const Sizing& sizing, const TransferConfig& config,
                         ReportBuilder& report_builder)
    : sizing_(sizing),
      config_(config),
      report_builder_(report_builder),
      applies_(config.direction == Direction::read &&
               (config.cache_footprint || config.fills_cache ||
                sizing.page_cache == PageCacheMode::fill)) {
  if (config.cache_footprint && config.require && config.require != Route::remote) {
    const bool fills = config.require == Route::cached || config.require == Route::mapped;
    answer(fills, "required_route",
           fmt::format("the route '{}' was required", to_string(*config.require)));
  }
}

void CachePolicy::admit(const storage::Store& store) {
  if (applies_) drives_.insert(store.traits().drive);
}

void CachePolicy::begin(std::span<const device::Piece> pieces) {
  pieces_ = pieces;
  fill_.reset();
}

CacheFill CachePolicy::for_cold(storage::Store& store, Extent extent) {
  if (!applies_ || store.uncached_refusal()) return CacheFill::none;
  if (!fill_) {
    const Coverage covered = coverage();
    const CacheFill fill = covered == Coverage::dense ? CacheFill::huge_pages : CacheFill::exact;
    fill_ = should_fill(store, extent, covered) ? fill : CacheFill::none;
  }
  return *fill_;
}

CacheFill CachePolicy::for_required() {
  if (!fill_) {
    const bool is_dense = config_.cache_footprint && coverage() == Coverage::dense;
    fill_ = is_dense ? CacheFill::huge_pages : CacheFill::exact;
  }
  return *fill_;
}

// The pieces are dense if they make up three quarters of the huge pages that they touch. The ranks
// on one node share the page cache, and are taken to read the neighbouring slices.
CachePolicy::Coverage CachePolicy::coverage() const {
  std::uint64_t wanted = 0;
  std::uint64_t touched = 0;
  std::uint64_t touched_end = 0;
  for (const device::Piece& piece : pieces_) {
    wanted += piece.count * piece.transform.source_width();
    const std::uint64_t begin = std::max(touched_end, align_down(piece.begin(), huge_page));
    touched_end = align_up(piece.end(), huge_page);
    touched += touched_end - begin;
  }
  if (wanted * node::ranks_on_node() >= touched / 4 * 3) return Coverage::dense;
  return touched <= max_small_coverage ? Coverage::small : Coverage::scattered;
}

bool CachePolicy::should_fill(storage::Store& store, Extent extent, Coverage coverage) {
  constexpr const char* to_fill = "To cache them anyway, set the option 'page_cache' to 'fill'.";
  if (sizing_.page_cache != PageCacheMode::automatic) {
    const bool fills = sizing_.page_cache == PageCacheMode::fill;
    return answer(fills, "option", "the option 'page_cache' says so");
  }
  CacheFindings& found = report_builder_.cache_findings();
  const std::lock_guard lock(found.mutex);
  if (config_.cache_footprint && !found.fits)
    found.fits = fits_page_cache(config_.cache_footprint());
  if (!found.fits.value_or(true))
    return answer(false, "low_memory", "the files would take over half of the free memory",
                  to_fill);
  if (config_.fills_cache) return answer(true, "reread", "the job reads them again");
  if (coverage == Coverage::scattered)
    return answer(false, "scattered", "the job reads only scattered parts of the files", to_fill);
  if (report_builder_.bytes() + config_.expected_bytes < min_sampled_job) {
    return answer(true, "small_read",
                  fmt::format("that costs little for the first {}", format_bytes(min_sampled_job)));
  }
  if (!found.drive_rate) found.drive_rate = sample_drive(store, extent.offset);
  const double rate = *found.drive_rate * static_cast<double>(drives_.size());
  const double limit = std::min(max_fill_rate, fill_rate_per_thread * sizing_.threads);
  const std::string rates =
      fmt::format("storage reads about {:.1f} GB/s, and filling keeps up with {:.1f} GB/s",
                  rate / 1e9, limit / 1e9);
  return rate <= limit ? answer(true, "slow_drive", rates)
                       : answer(false, "fast_drive", rates, to_fill);
}

// Adds the reason to the report, and returns `fills`.
bool CachePolicy::answer(bool fills, const char* code, const std::string& because,
                         const char* fix) {
  const char* const action = fills ? "fill" : "bypass";
  report_builder_.page_cache({fmt::format("{}_{}", action, code),
                              fmt::format("Cold bytes {} the page cache: {}.", action, because),
                              fix});
  return fills;
}

}  // namespace headrace::engine
