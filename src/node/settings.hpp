#pragma once

#include <cstdint>
#include <nlohmann/json_fwd.hpp>
#include <string>

#include "headrace/options.hpp"
#include "util/arithmetic.hpp"

namespace headrace::node {

/// Options with every value decided. The initialisers are the defaults.
struct Settings {
  /// These stand for sizes that are computed when they are first needed.
  static constexpr std::uint64_t share_of_memory = UINT64_MAX;
  static constexpr std::uint64_t share_of_drive = UINT64_MAX;

  /// 14 threads fill a PCIe 5 link. On 16 cores they leave one to the caller and one to the fence
  /// thread.
  std::uint64_t threads = 14;
  std::uint64_t pinned_budget = 256 * MiB;
  std::uint64_t scratch_budget = 288 * MiB;
  std::uint64_t decode_gpu_budget = 120 * MiB;
  std::uint64_t chunk_size = 4 * MiB;
  std::uint64_t queue_depth = 16;
  std::uint64_t snapshot_gpu_budget = 0;
  std::uint64_t snapshot_host_budget = share_of_memory;
  std::uint64_t connections = 64;
  std::uint64_t retry_seconds = 30;
  std::uint64_t cache_size = share_of_drive;
  PageCacheMode page_cache = PageCacheMode::automatic;
  bool io_uring = true;
  bool mapped = true;
  bool direct = true;
  bool force_cufile = false;
  bool counters = true;
  std::string cufile_library;
  std::string trace;
  std::string cache_dir;
  bool trust_file_dates = false;
  bool trust_server_dates = false;
  std::string s3_endpoint;
  std::string s3_region;
  std::optional<bool> s3_path_style;
  bool s3_requester_pays = false;
  std::string s3_encryption;
  std::string s3_kms_key_id;
  std::string s3_customer_key;
  std::function<Credentials()> credentials;
};

/// Sets the options in a config file's JSON object. An error message begins with `origin`.
void set_options(Options& options, const nlohmann::json& json, std::string_view origin);

/// Fills what `arguments` leaves unset from the environment, then from the config file.
Settings resolve_settings(const Options& arguments);

}  // namespace headrace::node
