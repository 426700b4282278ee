// cuFile's binary interface, in Headrace's own words, so that a build needs no NVIDIA header.
#pragma once

#include <sys/types.h>

#include <array>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <ctime>
#include <type_traits>

namespace headrace::storage::cufile {

enum Code : int {  // NOLINT(performance-enum-size): as wide as C's
  ok = 0,
  driver_not_initialized = 5001,
  unsupported_limit = 5003,
  platform_not_supported = 5007,
  io_not_supported = 5008,
  cuda_driver_error = 5011,
  beyond_mapped_size = 5017,
  invalid_file_type = 5018,
  invalid_open_flag = 5019,
  invalid_value = 5022,
  memory_already_registered = 5023,
  memory_not_registered = 5024,
  permission_denied = 5025,
  driver_already_open = 5026,
  handle_not_registered = 5027,
  handle_already_registered = 5028,
  internal_error = 5030,
  new_descriptor_failed = 5031,
  async_not_supported = 5038,
};

struct Status {
  int code;
  int cuda_code;
};

/// A failure, as a function with that result gives it.
template <class Result>
Result as_result(int code) {
  if constexpr (std::is_same_v<Result, Status>) {
    constexpr int unknown_cuda_error = 999;
    return {code, code == cuda_driver_error ? unknown_cuda_error : 0};
  } else {
    return static_cast<Result>(-code);
  }
}

struct Description {
  static constexpr int of_descriptor = 1;
  int type = of_descriptor;
  union {
    int fd;
    void* opaque;
  } handle{};
  const void* operations = nullptr;
};

struct Properties {
  unsigned driver_major, driver_minor;
  std::size_t poll_threshold_kib, max_direct_io_kib;
  unsigned file_systems, controls, features;
  unsigned device_cache_kib, buffer_cache_kib, pinned_kib, batch_size, batch_timeout_ms;
};

struct BatchEntry {
  static constexpr int batch_mode = 1;
  int mode;
  void* base;
  off_t file_offset;
  off_t buffer_offset;
  std::size_t size;
  void* handle;
  int opcode;  ///< 0 reads, and 1 writes.
  void* cookie;
};

struct BatchEvent {
  static constexpr int invalid = 0x04, cancelled = 0x08, complete = 0x10, failed = 0x40;
  void* cookie;
  int status;
  ssize_t result;
};

struct Buffer {
  void* base;
  std::size_t size;
};

/// Which of a stream call's arguments are read when it is made, and not when it runs.
enum Fixed : std::uint8_t { fixed_buffer_offset = 1, fixed_file_offset = 2, fixed_size = 4 };

struct Outcomes {
  std::uint64_t succeeded, failed;
};

/// As in versions 1.15 to 1.18. Later ones are longer.
struct Level1 {
  std::array<Outcomes, 2> operations;  // these pairs are for reads and for writes
  Outcomes handles_registered, handles_released, buffers_registered, buffers_released;
  std::array<std::uint64_t, 2> bytes, rate, mean_latency, operation_rate, total_latency;
  std::array<std::uint64_t, 42> batches;
};

struct Level2 {
  Level1 basic;
  std::array<std::array<std::uint64_t, 32>, 2> sizes;
};

struct PathCounts {
  std::uint64_t bytes, rate, utilisation, duration, total, p2p, nvfs, posix, unaligned, routed;
};

struct GpuCounts {
  std::array<char, 16> uuid;
  PathCounts reads;
  std::uint64_t sparse_regions, inline_regions, read_errors;
  PathCounts writes;
  std::array<std::uint64_t, 6> others;
};

/// What level 3 adds to level 2.
struct Gpus {
  std::uint32_t count;
  std::array<GpuCounts, 16> each;
};

struct Level3 {
  Level2 detailed;
  Gpus gpus;
};

static_assert(sizeof(Level2) == 1024 && sizeof(Level3) == 5000 && sizeof(Properties) == 56);

}  // namespace headrace::storage::cufile

// Every function, as X(result, name, parameters, arguments), with its types in that namespace.
// clang-format off
#define HEADRACE_CUFILE_CALLS(X) \
  HEADRACE_CUFILE_IO_CALLS(X) HEADRACE_CUFILE_SETTING_CALLS(X) HEADRACE_CUFILE_DRIVER_CALLS(X)

#define HEADRACE_CUFILE_IO_CALLS(X) \
  X(Status, cuFileDriverOpen, (), ()) \
  X(Status, cuFileDriverClose, (), ()) \
  X(Status, cuFileDriverClose_v2, (), ()) \
  X(long, cuFileUseCount, (), ()) \
  X(Status, cuFileHandleRegister, (void** handle, Description* file), (handle, file)) \
  X(void, cuFileHandleDeregister, (void* handle), (handle)) \
  X(Status, cuFileBufRegister, (const void* base, size_t size, int flags), (base, size, flags)) \
  X(Status, cuFileBufDeregister, (const void* base), (base)) \
  X(ssize_t, cuFileRead, (void* handle, void* base, size_t size, off_t offset, off_t skip), \
    (handle, base, size, offset, skip)) \
  X(ssize_t, cuFileWrite, (void* handle, void* base, size_t size, off_t offset, off_t skip), \
    (handle, base, size, offset, skip)) \
  X(ssize_t, cuFileReadv, \
    (void* handle, const Buffer* buffers, size_t count, off_t offset, unsigned flags), \
    (handle, buffers, count, offset, flags)) \
  X(ssize_t, cuFileWritev, \
    (void* handle, const Buffer* buffers, size_t count, off_t offset, unsigned flags), \
    (handle, buffers, count, offset, flags)) \
  X(Status, cuFileBatchIOSetUp, (void** batch, unsigned capacity), (batch, capacity)) \
  X(Status, cuFileBatchIOSubmit, (void* batch, unsigned count, BatchEntry* entries, unsigned flags), \
    (batch, count, entries, flags)) \
  X(Status, cuFileBatchIOGetStatus, \
    (void* batch, unsigned least, unsigned* count, BatchEvent* events, timespec* timeout), \
    (batch, least, count, events, timeout)) \
  X(Status, cuFileBatchIOCancel, (void* batch), (batch)) \
  X(void, cuFileBatchIODestroy, (void* batch), (batch)) \
  X(Status, cuFileStreamRegister, (void* stream, unsigned flags), (stream, flags)) \
  X(Status, cuFileStreamDeregister, (void* stream), (stream)) \
  X(Status, cuFileReadAsync, \
    (void* handle, void* base, size_t* size, off_t* offset, off_t* skip, ssize_t* result, \
     void* stream), (handle, base, size, offset, skip, result, stream)) \
  X(Status, cuFileWriteAsync, \
    (void* handle, void* base, size_t* size, off_t* offset, off_t* skip, ssize_t* result, \
     void* stream), (handle, base, size, offset, skip, result, stream))

#define HEADRACE_CUFILE_SETTING_CALLS(X) \
  X(Status, cuFileGetVersion, (int* version), (version)) \
  X(Status, cuFileDriverGetProperties, (Properties* properties), (properties)) \
  X(Status, cuFileDriverSetPollMode, (bool poll, size_t kib), (poll, kib)) \
  X(Status, cuFileDriverSetMaxDirectIOSize, (size_t kib), (kib)) \
  X(Status, cuFileDriverSetMaxCacheSize, (size_t kib), (kib)) \
  X(Status, cuFileDriverSetMaxPinnedMemSize, (size_t kib), (kib)) \
  X(Status, cuFileGetParameterSizeT, (int key, size_t* value), (key, value)) \
  X(Status, cuFileSetParameterSizeT, (int key, size_t value), (key, value)) \
  X(Status, cuFileGetParameterBool, (int key, bool* value), (key, value)) \
  X(Status, cuFileSetParameterBool, (int key, bool value), (key, value)) \
  X(Status, cuFileGetParameterString, (int key, char* text, int room), (key, text, room)) \
  X(Status, cuFileSetParameterString, (int key, const char* text), (key, text)) \
  X(Status, cuFileGetParameterMinMaxValue, (int key, size_t* least, size_t* most), \
    (key, least, most)) \
  X(Status, cuFileSetStatsLevel, (int level), (level)) \
  X(Status, cuFileGetStatsLevel, (int* level), (level)) \
  X(Status, cuFileStatsStart, (), ()) \
  X(Status, cuFileStatsStop, (), ()) \
  X(Status, cuFileStatsReset, (), ()) \
  X(Status, cuFileGetStatsL1, (Level1* stats), (stats)) \
  X(Status, cuFileGetStatsL2, (Level2* stats), (stats)) \
  X(Status, cuFileGetStatsL3, (Level3* stats), (stats))

// Those that mean something only to NVIDIA's own library.
#define HEADRACE_CUFILE_DRIVER_CALLS(X) \
  X(Status, cuFileGetBARSizeInKB, (int gpu, size_t* size), (gpu, size)) \
  X(Status, cuFileExportPCIeTopology, (const char* path), (path)) \
  X(Status, cuFileDriverGetP2PFlags, (int target, int* flags), (target, flags)) \
  X(Status, cuFileDriverSetP2PFlags, (int target, int flags), (target, flags)) \
  X(Status, cuFileGetParameterPosixPoolSlabArray, (size_t* sizes, size_t* counts, int length), \
    (sizes, counts, length)) \
  X(Status, cuFileSetParameterPosixPoolSlabArray, \
    (const size_t* sizes, const size_t* counts, int length), (sizes, counts, length)) \
  X(Status, cuFileGetParameterGpuBounceBufferSlabArray, \
    (size_t* sizes, size_t* counts, int length), (sizes, counts, length)) \
  X(Status, cuFileSetParameterGpuBounceBufferSlabArray, \
    (const size_t* sizes, const size_t* counts, int length), (sizes, counts, length))
// clang-format on

namespace headrace::storage::cufile {

/// A library's functions. Those that its version lacks are null.
struct Calls {
  Calls() = default;
  /// `find` gives the address for a name.
  template <std::invocable<const char*> Find>
  explicit Calls(Find find) {
#define HEADRACE_FIND(result, name, parameters, arguments) \
  name = reinterpret_cast<decltype(name)>(find(#name));
    HEADRACE_CUFILE_CALLS(HEADRACE_FIND)
#undef HEADRACE_FIND
  }

// NOLINTNEXTLINE(bugprone-macro-parentheses): they are types
#define HEADRACE_MEMBER(result, name, parameters, arguments) result(*name) parameters = nullptr;
  HEADRACE_CUFILE_CALLS(HEADRACE_MEMBER)
#undef HEADRACE_MEMBER
};

}  // namespace headrace::storage::cufile
