// What `headrace pack` and `headrace unpack` do: converting between safetensors files and their
// compressed form, packed (.hrpack) files. Both use the shared engine.
#pragma once

#include <cstdint>

#include "headrace/codec.hpp"
#include "tools/copy/copy.hpp"

namespace headrace::tools::copy {

struct RepackResult {
  CopyResult copied;
  /// The two sizes count only the files that were converted.
  std::uint64_t original_bytes = 0;
  std::uint64_t packed_bytes = 0;
};

/// `source` is a file, an index, a manifest or a folder. Its other files are copied unchanged.
RepackResult pack_files(const storage::Location& source, const storage::Location& destination,
                        Codec codec, const CopyProgress& progress);
RepackResult unpack_files(const storage::Location& source, const storage::Location& destination,
                          const CopyProgress& progress);

/// Rates are in uncompressed bytes a second.
struct PackEstimate {
  std::uint64_t bytes = 0;
  std::uint64_t sampled_bytes = 0;
  double ratio = 1;        ///< The packed size divided by the original size.
  double pack_rate = 0;    ///< On one core.
  double decode_rate = 0;  ///< On one core.
  unsigned threads = 1;    ///< Of a load.
  bool decodes_on_gpu = false;
  double max_load_rate = 0;  ///< Of the packed model, from host memory. It is measured.
  double load_rate = 0;      ///< Of the packed model, from storage of the given rate.
  bool pays = false;         ///< Whether the packed model would load clearly faster.
};

/// Estimates from a sample of its frames whether a model would load to the device faster if it were
/// packed.
PackEstimate estimate_packing(const storage::Location& source, Codec codec, DeviceId device,
                              double storage_rate, const CopyProgress& progress);

}  // namespace headrace::tools::copy
