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

namespace engine {
class OrderedRead;
}  // namespace engine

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
  /// No byte moves before the work now queued on this stream has ended. Null means a GPU's default
  /// stream, and no stream for host memory. Unset waits for nothing.
  std::optional<Stream> stream = Stream();
  /// Sends every byte by this route, or fails. Partial blocks are exempt in a write, and so is the
  /// file's last block in a direct read.
  std::optional<Route> require;
  /// Says that `result` follows at once, so that the calling thread may start the work of a small
  /// transfer.
  bool will_wait = false;
  /// For a read: work that is queued on `stream` afterwards waits for the bytes. The stream goes on
  /// after a failure too. With no stream, the call itself waits.
  bool ordered = false;
};

/// A read or write in progress. It keeps the file open and the buffers' owners alive. Any thread
/// may use it. The destructor waits for the transfer to end.
class [[nodiscard]] FileTransfer {
 public:
  FileTransfer(FileTransfer&&) noexcept;
  FileTransfer& operator=(FileTransfer&&) noexcept;
  ~FileTransfer();

  /// The bytes that each range moves. A read stops at the end of the file, as that was at the call.
  const std::vector<std::uint64_t>& counts() const;
  bool done() const;
  /// Waits, and returns the report or throws the first error. Either way no byte is still moving.
  /// `poll` is called about 20 times a second; throwing from it cancels the transfer.
  Report result(const std::function<void()>& poll = nullptr);
  /// Stops what has not started and waits for the rest. Unless the transfer had ended, `result`
  /// then throws.
  void cancel();

 private:
  friend class File;
  friend class Table;
  struct State;
  explicit FileTransfer(std::unique_ptr<State> state);
  FileTransfer(std::unique_ptr<engine::OrderedRead> ordered, std::vector<std::uint64_t> counts);
  std::unique_ptr<State> state_;
};

/// An open file. Copies share it, and it closes with the last of them and of its transfers.
///
/// Any number of threads may use it. Transfers may run in any order. So if two overlap, in the file
/// or in memory, and either writes to the overlap, wait for one before starting the other.
class File {
 public:
  /// Without an `engine`, the file uses Engine::shared().
  explicit File(const std::filesystem::path& path, OpenMode mode = OpenMode::read,
                const std::optional<Engine>& engine = std::nullopt);

  std::uint64_t size() const;

  FileTransfer read(const Region& buffer, std::uint64_t offset,
                    const TransferOptions& options = {}) const;
  FileTransfer write(const Region& buffer, std::uint64_t offset,
                     const TransferOptions& options = {}) const;
  /// Reads many ranges, in any order and on any devices. Nearby ranges share one read.
  FileTransfer readv(std::span<const FileRange> ranges, const TransferOptions& options = {}) const;
  /// Writes many ranges. It is an error if they overlap in the file.
  FileTransfer writev(std::span<const FileRange> ranges, const TransferOptions& options = {}) const;

  /// Makes the writes that have ended durable.
  void sync() const;

  /// Registers a GPU buffer with cuFile. While the result lives, DMA reaches the buffer itself
  /// instead of a staging slot, for every file of this engine. That pays for a buffer that is used
  /// many times. Null if there is no direct path.
  [[nodiscard]] std::shared_ptr<void> register_buffer(const Region& buffer) const;

 private:
  struct State;
  FileTransfer start(bool writes, std::span<const FileRange> ranges,
                     const TransferOptions& options) const;
  FileTransfer read_ordered(std::span<const FileRange> ranges,
                            const TransferOptions& options) const;
  std::shared_ptr<State> state_;
};

inline File open(const std::filesystem::path& path, OpenMode mode = OpenMode::read,
                 const std::optional<Engine>& engine = std::nullopt) {
  return File(path, mode, engine);
}

}  // namespace headrace
