// Whether bytes that are not in the page cache are read through it, so that the next read finds
// them there, or past it. This is the meaning of the option `page_cache`.
#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <span>

#include "engine/sizing.hpp"
#include "engine/transfer_state.hpp"
#include "storage/store.hpp"

namespace headrace::engine {

/// Whether files of this size fit easily in the page cache: in half of the memory that the host and
/// the cgroup have available.
bool fits_page_cache(std::uint64_t bytes);

/// What a read adds to the page cache.
enum class CacheFill : std::uint8_t {
  none,
  exact,       ///< Only its own bytes, as small pages.
  huge_pages,  ///< The whole blocks of 2 MiB that it touches, which takes far less CPU time.
};

/// Decides for one transfer, and adds the reasons to the report. It asks for the memory and the
/// drive's speed only when bytes are cold, and at most once for each job.
class CachePolicy {
 public:
  CachePolicy(const Sizing& sizing, const TransferConfig& config, ReportBuilder& report_builder);

  void admit(const storage::Store& store);
  /// Names the pieces that the next calls are about. They must outlive those calls.
  void begin(std::span<const device::Piece> pieces);

  /// How to read a cold extent. The result is `none` too if the store leaves no choice, since it
  /// refuses O_DIRECT. This may block for one read of up to 16 MiB, which measures the drive.
  CacheFill for_cold(storage::Store& store, Extent extent);
  /// How to read by the route `cached`, where that route is required.
  CacheFill for_required();

 private:
  enum class Coverage : std::uint8_t { dense, small, scattered };

  Coverage coverage() const;
  bool should_fill(storage::Store& store, Extent extent, Coverage coverage);
  bool answer(bool fills, const char* code, const std::string& because, const char* fix = "");

  const Sizing& sizing_;
  const TransferConfig& config_;
  ReportBuilder& report_builder_;
  const bool applies_;
  std::set<std::uint64_t> drives_;
  std::span<const device::Piece> pieces_;
  std::optional<CacheFill> fill_;  // for `pieces_`, once it is known
};

}  // namespace headrace::engine
