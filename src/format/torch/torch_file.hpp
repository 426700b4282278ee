// The files that torch.save writes.
//
// Such a file holds one pickle and many *storages*, which are runs of raw bytes. The pickle
// describes each tensor as a strided view of a storage. Since PyTorch 1.6, all are members of a zip
// archive. In a *legacy* file they follow one another.
#pragma once

#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "format/format.hpp"

namespace headrace::format::torch {

/// A tensor within dicts, lists or objects is named by its keys, joined with dots.
extern const Format torch_format;

/// A tensor as a pickle describes it. The entry's offset counts from the start of the storage.
struct StorageView {
  IndexEntry entry;
  std::string storage;  ///< The storage's key.
  bool is_f4 = false;   ///< The entry is U8 so far, with an element for each pair of F4 values.
};

/// Reads the pickles of archives, and remembers them, so that equal ones are read once.
/// Thread-safe.
class KnownPickles {
 public:
  const std::vector<StorageView>& views_of(std::string pickle, std::string_view file);

 private:
  std::mutex mutex_;
  std::map<std::string, std::vector<StorageView>> views_;
};

/// The tensors of the zip archive that is the extent `within` of a file.
std::vector<IndexEntry> parse_archive(const FileProbe& file, Extent within, KnownPickles& known);

/// The dtype that PyTorch calls, for example, "torch.bfloat16". Unset if safetensors has none.
std::optional<DType> dtype_from_torch(std::string_view name);
/// The IndexEntry::fault of a tensor that has such a dtype.
std::string dtype_fault(std::string_view name);

/// Converts PyTorch's sizes or indices to those of safetensors, which counts F4 values and not
/// pairs.
Shape stored_sizes(Shape sizes, DType dtype);

}  // namespace headrace::format::torch
