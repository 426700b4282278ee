// Moving bytes between a file and any host or GPU memory.
//
//   headrace::File file = headrace::open("table.bin");
//   headrace::FileTransfer transfer = file.read(buffer, offset, {.stream = stream});
//   ...                                    // other work
//   headrace::Report report = transfer.result();
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "headrace/load.hpp"

namespace headrace {

enum class OpenMode : std::uint8_t {
  read,    ///< "r"
  create,  ///< "w": makes or empties the file. It can be read too.
  update,  ///< "r+": reads and writes a file that exists.
};

/// Memory, and the offset in the file that its first byte belongs at.
struct FileRange {
  Region buffer;
  std::uint64_t offset = 0;
};

struct TransferOptions {
  /// No byte moves before the work now queued on it has ended. Null is a GPU's default stream, and
  /// nothing for host memory. Unset waits for nothing. Later work on it does not wait.
  std::optional<Stream> stream = Stream();
  /// Sends every byte by this route, or fails. Parts of blocks are exempt, in a write and in a
  /// direct read of the file's last block.
  std::optional<Route> require;
  /// Says that `result` follows at once, so that this thread may do the work of a small transfer.
  bool will_wait = false;
};

/// A read or write under way. It holds the file open, and the buffers' owners. Any thread may use
/// it. Its destructor waits for its end.
class [[nodiscard]] FileTransfer {
 public:
  FileTransfer(FileTransfer&&) noexcept;
  FileTransfer& operator=(FileTransfer&&) noexcept;
  ~FileTransfer();

  /// The bytes of each range. A read's are short at the end of the file, as it was at the call.
  const std::vector<std::uint64_t>& counts() const;
  bool done() const;
  /// Waits, and gives the report or throws the first error. Either way no byte is still moving.
  /// `poll` is called about 20 times a second; throwing from it cancels the transfer.
  Report result(const std::function<void()>& poll = nullptr);
  /// Stops what has not started and waits for the rest. Unless it had ended, `result` then throws.
  void cancel();

 private:
  friend class File;
  struct State;
  explicit FileTransfer(std::unique_ptr<State> state);
  std::unique_ptr<State> state_;
};

/// An open file. Copies share it, and it closes with the last of them and of its transfers.
///
/// Any number of threads may use it. Transfers may run in any order, so those that overlap, in the
/// file or in memory, must wait for each other unless both only read it.
class File {
 public:
  /// Unless it names an engine, the shared one serves it.
  explicit File(const std::filesystem::path& path, OpenMode mode = OpenMode::read,
                const std::optional<Engine>& engine = std::nullopt);

  std::uint64_t size() const;

  FileTransfer read(const Region& buffer, std::uint64_t offset,
                    const TransferOptions& options = {}) const;
  FileTransfer write(const Region& buffer, std::uint64_t offset,
                     const TransferOptions& options = {}) const;
  /// The ranges may be in any order, and on different devices. Near ones share a read.
  FileTransfer readv(std::span<const FileRange> ranges, const TransferOptions& options = {}) const;
  /// The same, but it is an error if they overlap in the file.
  FileTransfer writev(std::span<const FileRange> ranges, const TransferOptions& options = {}) const;

  /// Makes the writes that have ended durable.
  void sync() const;

  /// While the result lives, DMA reaches the buffer itself and not a slot, for every file of this
  /// engine. It pays for a buffer that is used many times. Null where there is no direct path.
  [[nodiscard]] std::shared_ptr<void> register_buffer(const Region& buffer) const;

 private:
  struct State;
  FileTransfer start(bool writes, std::span<const FileRange> ranges,
                     const TransferOptions& options) const;
  std::shared_ptr<State> state_;
};

inline File open(const std::filesystem::path& path, OpenMode mode = OpenMode::read,
                 const std::optional<Engine>& engine = std::nullopt) {
  return File(path, mode, engine);
}

}  // namespace headrace
