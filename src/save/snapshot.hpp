#pragma once

#include <functional>
#include <map>
#include <memory>
#include <vector>

#include "outgoing.hpp"
#include "runtime.hpp"
#include "shelf.hpp"

namespace headrace {

/// Copies of tensors, as a stream leaves them. Each goes to its own GPU if the budget allows, else
/// to host memory, else nowhere: it is then streamed from where it is.
class Snapshot {
 public:
  /// Queues the copies. Where there is too little room, it tries again for as long as
  /// `wait_for_room` says that some may have been freed. The runtime must outlive it.
  Snapshot(Runtime& runtime, std::vector<Outgoing> sources, Stream stream, Tally& tally,
           const std::function<bool()>& wait_for_room);
  Snapshot(const Snapshot&) = delete;
  Snapshot& operator=(const Snapshot&) = delete;
  ~Snapshot();

  /// Whether no tensor is streamed.
  bool is_whole() const { return !bytes_.contains(streamed); }
  /// For the report's `snapshot`.
  const std::map<std::string, std::uint64_t>& bytes() const { return bytes_; }
  /// Waits until the stream has come to the end of the copies, and gives what is to be written.
  const std::vector<Outgoing>& wait();

 private:
  static constexpr const char* streamed = "streamed";

  void lay_out(Runtime& runtime, Tally& tally);
  void capture(Runtime& runtime, Stream stream);
  void wait_for_fences();
  void drain() noexcept;

  std::vector<Outgoing> sources_;
  std::vector<Outgoing> tensors_;
  std::map<std::pair<int, int>, Shelf> shelves_;  // by the ordinals of the source and of the memory
  std::map<std::string, std::uint64_t> bytes_;
  std::vector<std::unique_ptr<Fence>> fences_;
};

}  // namespace headrace
