#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "headrace/load.hpp"
#include "runtime.hpp"
#include "safetensors.hpp"
#include "store.hpp"

namespace headrace {

/// An opened source, with all its headers checked. Tensors are numbered in file order.
class Model {
 public:
  struct Place {
    Store* store;
    std::uint64_t offset;
  };

  Model(const Source& source, const Runtime& runtime, const LoadOptions& options);

  /// The source, as messages name it.
  const std::string& name() const { return name_; }
  const std::vector<std::filesystem::path>& files() const { return files_; }
  const std::vector<TensorInfo>& tensors() const { return tensors_; }
  const Place& place(std::size_t tensor) const { return places_[tensor]; }
  const std::optional<Metadata>& metadata() const { return metadata_; }

  /// Tells the options' `progress` that no byte has moved yet.
  const Poll& poll() const { return poll_; }

  std::optional<std::size_t> find(std::string_view name) const;
  /// Throws if no tensor has that name.
  std::size_t index_of(std::string_view name) const;

 private:
  void add_file(const std::filesystem::path& path, const Runtime& runtime);
  void add_shards(const std::filesystem::path& index_path, Store& index, const Runtime& runtime);
  void add_tensors(const std::filesystem::path& path, std::unique_ptr<Store> store,
                   const std::vector<std::string>* only);

  const Poll poll_;
  std::string name_;
  std::vector<std::filesystem::path> files_;
  std::vector<std::unique_ptr<Store>> stores_;
  std::vector<TensorInfo> tensors_;
  std::vector<Place> places_;
  std::optional<Metadata> metadata_;
  std::unordered_map<std::string_view, std::size_t> by_name_;  // views into tensors_
};

}  // namespace headrace
