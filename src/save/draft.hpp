#pragma once

#include <filesystem>
#include <functional>
#include <string_view>

#include "handles.hpp"
#include "writer.hpp"

namespace headrace {

/// The right to replace one thing in a folder, and a hidden place there for the new files.
///
/// Savers of one subject take turns, in any processes. Each clears what the last has left.
class Draft {
 public:
  /// Waits for its turn. The context must outlive it.
  Draft(const std::filesystem::path& folder, std::string_view subject, const WriteContext& context);
  Draft(const Draft&) = delete;
  Draft& operator=(const Draft&) = delete;
  ~Draft();

  /// Whether one is held, or was left by a saver that was killed or could not sweep.
  static bool is_begun(const std::filesystem::path& folder, std::string_view subject);

  /// A name that no tool takes for a model's.
  std::filesystem::path new_file() const;
  /// Makes the names beside `path` durable, and then replaces it with this text, durably.
  void commit(const std::filesystem::path& path, std::string_view text) const;
  /// Sweeps before the work, to make room, and after it, whether it has failed or not. A sweep that
  /// fails is only reported.
  void between_sweeps(const std::function<void()>& sweep, const std::function<void()>& work) const;

 private:
  bool try_lock();
  void clear() const noexcept;

  const std::filesystem::path path_;
  const WriteContext& context_;
  Descriptor lock_;
  mutable bool is_swept_ = true;
};

}  // namespace headrace
