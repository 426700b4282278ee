// Reading a model one tensor at a time, as safetensors' safe_open does.
#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string_view>
#include <vector>

#include "headrace/load.hpp"

namespace headrace {

namespace model {
class ModelReader;
}  // namespace model

/// An open source, read one tensor at a time. Any number of threads may use it at once.
///
/// While whole tensors are asked for in name order or in file order, the next ones are read
/// ahead, within the engine's scratch budget.
class Reader {
 public:
  /// Reads and checks the headers. The options `names`, `filter` and `slices` do not apply, and
  /// each read names its own `stream`. `progress` gets a total of 0.
  explicit Reader(const Source& source, const LoadOptions& options = {});
  Reader(Reader&&) noexcept;
  Reader& operator=(Reader&&) noexcept;
  ~Reader();

  const std::vector<std::filesystem::path>& files() const;
  /// The tensors as stored, in file order.
  const std::vector<TensorInfo>& tensors() const;
  /// Throws if no tensor has that name.
  const TensorInfo& info(std::string_view name) const;
  /// Unset where no file has any. Where files disagree on a key, the first wins.
  const std::optional<Metadata>& metadata() const;

  Tensor get_tensor(std::string_view name, Stream stream = nullptr);
  Tensor get_slice(std::string_view name, const std::vector<Slice>& slices,
                   Stream stream = nullptr);

  /// All that was read so far, read-ahead included, and the time since the reader was opened.
  Report report() const;
  /// For Headrace's own use.
  const model::ModelReader& model() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

/// Opens a source as the safetensors package does.
inline Reader safe_open(const Source& source, const LoadOptions& options = {}) {
  return Reader(source, options);
}

}  // namespace headrace
