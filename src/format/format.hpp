// The table of the file formats that hold tensors.
//
// To add a format, make a folder under src/format that defines a Format, and list it in the table
// in format.cpp. Loading, selection, slices, conversion and the search of folders then work for it.
// A load picks the format by `sniff` alone, and extensions serve only to find files. A file that
// begins as JSON is taken for a shard index or a manifest before any format is asked. Saves write
// only safetensors. PyTorch's files and GGUF are in a second table, which datasets do not see: only
// `is_model_file_name` and `parse_model_file` use it.
#pragma once

#include <span>
#include <string>
#include <string_view>

#include "format/sniff.hpp"
#include "format/tensor_index.hpp"

namespace headrace::format {

struct Format {
  /// The file name extensions, in lower case and with their dots.
  std::span<const std::string_view> extensions;
  /// Whether a file with these first bytes, up to `sniff_size` of them, has this format.
  bool (*sniff)(std::string_view start) = nullptr;
  /// Reads and checks a file's header, or throws. It reports checksums only if `wants_checksums`.
  /// The caller checks that the entries lie within their files.
  TensorIndex (*parse)(const FileProbe& file, bool wants_checksums) = nullptr;
  /// False for a format that only datasets read.
  bool holds_models = true;
};

/// Every format, in order of precedence.
std::span<const Format* const> formats();

/// The first format that recognizes a file's first bytes. Null if none does.
const Format* sniff_format(std::string_view start);

/// The format that has the extension of this file name, in either case. Null if none does.
const Format* format_for_name(std::string_view name);

/// Whether the file name has the extension of a format that holds models.
bool is_model_file_name(std::string_view name);

/// Every extension, for a message: ".npy, .safetensors or .hrpack".
std::string format_extensions();

/// Parses a file of a model. For a file in no such format, the error says what it is instead.
TensorIndex parse_model_file(const FileProbe& file, bool wants_checksums);

/// For tests: the table ends with one more format while this lasts. No other thread may use the
/// table during the constructor or the destructor.
class ScopedFormat {
 public:
  explicit ScopedFormat(const Format& format);
  ScopedFormat(const ScopedFormat&) = delete;
  ScopedFormat& operator=(const ScopedFormat&) = delete;
  ~ScopedFormat();
};

}  // namespace headrace::format
