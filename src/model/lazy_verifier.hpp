// Verifying a file's tensors as a caller asks for them, when the caller reads the bytes itself,
// from a mapping.
#pragma once

#include <atomic>
#include <vector>

#include "model/model_reader.hpp"

namespace headrace::model {

/// Thread-safe. The model must be one file that has checksums, and must outlive the verifier.
class LazyVerifier {
 public:
  explicit LazyVerifier(const ModelReader& model)
      : model_(model), is_verified_(model.tensors().size()) {}

  /// Throws if the tensor is damaged. Its bytes stay in the page cache for the caller.
  /// The tensors after it are verified too, up to as many bytes as have been verified so far, so
  /// that small tensors share their reads and a caller who wants few tensors pays for few.
  void verify(std::size_t tensor);
  bool is_verified(std::size_t tensor) const { return is_verified_.at(tensor); }

 private:
  std::size_t end_of_batch(std::size_t first) const;
  void verify_range(std::size_t first, std::size_t end);

  const ModelReader& model_;
  std::vector<std::atomic<bool>> is_verified_;
  std::atomic<std::uint64_t> verified_bytes_ = 0;
};

}  // namespace headrace::model
