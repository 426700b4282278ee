#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>

namespace headrace {

/// The keys that sign requests to S3.
struct Credentials {
  std::string access_key_id;
  std::string secret_access_key;
  std::string session_token;  ///< Empty unless they are temporary.
  std::optional<std::chrono::system_clock::time_point> expiration;
};

/// Whether a read of bytes that are not in the page cache leaves them there.
enum class PageCacheMode : std::uint8_t {
  automatic,  ///< "auto": a model is left there if it fits easily, and that costs little time.
  fill,
  bypass,
};

/// An engine's options. One that is left unset comes from its HEADRACE_* variable, else from the
/// JSON file that HEADRACE_CONFIG names, else from the default. See docs/options.md.
struct Options {
  /// The most threads that copy, for each device. Never more than the usable cores.
  std::optional<std::uint64_t> threads;
  /// The most bytes of host memory pinned at once, for each device.
  std::optional<std::uint64_t> pinned_budget;
  /// The most bytes of device memory held to move tensors, beyond those that the caller has.
  std::optional<std::uint64_t> scratch_budget;
  /// The bytes that each GPU holds to decode packed files, and again to encode them. With 0, the
  /// CPU does both.
  std::optional<std::uint64_t> decode_gpu_budget;
  /// The bytes in one read. Small budgets lower it.
  std::optional<std::uint64_t> chunk_size;
  /// The reads in flight on each drive.
  std::optional<std::uint64_t> queue_depth;
  /// The most bytes on each GPU that save_async may keep for snapshots. The default is none.
  std::optional<std::uint64_t> snapshot_gpu_budget;
  /// The most bytes of host memory that save_async may keep for snapshots. The default is a quarter
  /// of the available memory, divided among the training processes on this machine.
  std::optional<std::uint64_t> snapshot_host_budget;
  /// What reads do with the page cache, unless they require a route.
  std::optional<PageCacheMode> page_cache;
  /// False reads with a pool of threads instead of io_uring.
  std::optional<bool> io_uring;
  /// False never picks the `mapped` route unless it is required.
  std::optional<bool> mapped;
  /// False never uses cuFile.
  std::optional<bool> direct;
  /// True sends all that it can through cuFile, even where that does no DMA. It is for tests.
  std::optional<bool> force_cufile;
  /// The path of NVIDIA's libcufile, where it is not found by itself.
  std::optional<std::string> cufile_library;
  /// False leaves this engine's bytes and times out of `stats`, and makes no NVTX ranges.
  std::optional<bool> counters;
  /// A file to write a trace of every read, copy and kernel to, for Perfetto.
  std::optional<std::string> trace;

  /// The most requests in flight on each server.
  std::optional<std::uint64_t> connections;
  /// The seconds for which a request that makes no progress is tried again.
  std::optional<std::uint64_t> retry_seconds;
  /// A folder on a local drive in which to keep what is downloaded. Empty keeps nothing.
  std::optional<std::string> cache_dir;
  /// The most bytes in that folder. The default is half of its file system.
  std::optional<std::uint64_t> cache_size;
  /// True promises that a local file never changes under its old date and size. A chmod or a backup
  /// is then never taken for such a change.
  std::optional<bool> trust_file_dates;
  /// True promises that a web server's file never changes under its old date and size. Such a file
  /// is then read once, and not twice.
  std::optional<bool> trust_server_dates;
  /// These three override AWS's environment variables and profile.
  std::optional<std::string> s3_endpoint;
  std::optional<std::string> s3_region;
  std::optional<bool> s3_path_style;
  /// True accepts the charges of a requester-pays bucket.
  std::optional<bool> s3_requester_pays;
  /// How S3 encrypts new objects: "AES256", "aws:kms" or "aws:kms:dsse". The default is the
  /// bucket's.
  std::optional<std::string> s3_encryption;
  /// The KMS key for new objects. It implies "aws:kms".
  std::optional<std::string> s3_kms_key_id;
  /// A key of your own (SSE-C), as 32 bytes in base64, for writing objects and for reading them.
  std::optional<std::string> s3_customer_key;
  /// Returns the credentials for S3. It is called on a separate thread: on first use, before the
  /// credentials expire, and when a server refuses them.
  std::function<Credentials()> credentials;

  /// Sets an option from text, such as ("pinned_budget", "16MiB"). An unknown key is an error
  /// that suggests the nearest known one.
  void set(std::string_view key, std::string_view value);
};

}  // namespace headrace
