// What `headrace pack` and `headrace unpack` do, with the shared engine. It may change in any
// release.
#pragma once

#include "headrace/codec.hpp"
#include "headrace/detail/objects.hpp"

namespace headrace::detail {

struct Repacked {
  Copied copied;
  /// These two are of the files that changed their form.
  std::uint64_t original_bytes = 0;
  std::uint64_t packed_bytes = 0;
};

/// The source is a file, an index, a manifest or a folder. What else belongs to it is copied.
Repacked pack(const std::filesystem::path& source, const std::filesystem::path& destination,
              Codec codec, const Progress& progress);
Repacked unpack(const std::filesystem::path& source, const std::filesystem::path& destination,
                const Progress& progress);

/// Rates are in bytes of the original a second.
struct Estimate {
  std::uint64_t bytes = 0;
  std::uint64_t sampled_bytes = 0;
  double ratio = 1;        ///< The packed size over the original's.
  double pack_rate = 0;    ///< Of one core.
  double decode_rate = 0;  ///< Of one core.
  unsigned threads = 1;
  double load_rate = 0;  ///< Packed, from storage of the given rate.
  bool pays = false;
};

Estimate estimate_packing(const std::filesystem::path& source, Codec codec, double storage_rate,
                          const Progress& progress);

}  // namespace headrace::detail
