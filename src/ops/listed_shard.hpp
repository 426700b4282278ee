#pragma once

#include <filesystem>
#include <mutex>
#include <optional>

#include "manifest.hpp"
#include "runtime.hpp"
#include "shard.hpp"

namespace headrace {

/// A file of a checkpoint. It is opened when it is first needed, since a rank needs few of them.
/// Thread-safe. All that it is given must outlive it.
class ListedShard {
 public:
  ListedShard(const Runtime& runtime, std::filesystem::path path, const Manifest& manifest,
              const Manifest::File& listed, Verify verify)
      : runtime_(runtime),
        path_(std::move(path)),
        manifest_(manifest),
        listed_(listed),
        verify_(verify) {}

  /// Its entries are the listed parts, in their order. Throws unless it is the listed file.
  const Shard& open();
  /// Whether `open` would wait for a server.
  bool is_far();

 private:
  Shard read() const;

  const Runtime& runtime_;
  const std::filesystem::path path_;
  const Manifest& manifest_;
  const Manifest::File& listed_;
  const Verify verify_;
  std::mutex mutex_;
  std::optional<Shard> shard_;
};

}  // namespace headrace
