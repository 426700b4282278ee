// Random models on disk, and a simple reference for what loading them must give.
#pragma once

#include <gmock/gmock.h>

#include <filesystem>
#include <random>
#include <string>
#include <vector>

#include "headrace/headrace.hpp"

namespace headrace::test {

namespace fs = std::filesystem;
using Random = std::mt19937_64;
/// A string, so that comparing is one memcmp.
using Bytes = std::string;

/// A new folder, removed with all that it holds. The default parent is on a drive.
class Folder {
 public:
  explicit Folder(const fs::path& parent = "/var/tmp");
  Folder(const Folder&) = delete;
  Folder& operator=(const Folder&) = delete;
  ~Folder();

  const fs::path& path() const { return path_; }
  /// Writes a file, and any folders above it.
  fs::path write(const fs::path& name, const Bytes& content) const;

 private:
  fs::path path_;
};

struct Stored {
  TensorInfo info;
  Bytes bytes;
};
using TestModel = std::vector<Stored>;

std::uint64_t pick(Random& random, std::uint64_t min, std::uint64_t max);
Bytes random_bytes(Random& random, std::uint64_t size);
Stored random_tensor(Random& random, TensorInfo info);
/// Scalars, empty, small and large tensors of many dtypes, which leave each other misaligned.
TestModel mixed_model(Random& random, unsigned tensors);
/// U8 tensors of one size, whose name order is their file order.
TestModel even_model(unsigned tensors, std::uint64_t bytes_each);
std::vector<Slice> random_slices(Random& random, const Shape& shape);

/// A safetensors file with this header, and no data.
Bytes with_length(const std::string& header);
Bytes serialise(const TestModel& model);

/// A slice of a tensor, converted if it is of floating point, one element at a time.
Stored expected(const Stored& tensor, const std::vector<Slice>& slices,
                std::optional<DType> dtype = std::nullopt);

/// Whether the bytes are equal, taking any two NaNs of `dtype` as equal. Says where they differ.
testing::AssertionResult same_values(const Bytes& actual, const Bytes& wanted,
                                     DType dtype = DType::u8);

Bytes read_file(const fs::path& path);
/// Drops a file's pages from `offset` on. False where the file system keeps them.
bool evict(const fs::path& path, std::uint64_t offset = 0);
std::uint64_t cached_bytes(const fs::path& path);

std::vector<std::string> codes(const std::vector<Reason>& reasons);

/// Whether `job` throws an Error of this kind whose message holds `text`.
testing::AssertionResult fails(const std::function<void()>& job, ErrorKind kind,
                               std::string_view text);

}  // namespace headrace::test
