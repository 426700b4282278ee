// cuFile's driver calls and parameters, and the drop-in's per-process state.
#include <limits>

#include "calls.hpp"
#include "process.hpp"
#include "util/error.hpp"
#include "util/fork.hpp"
#include "util/reason.hpp"

namespace headrace::dropin {
namespace {

SharedReason try_to_open(Session& session) {
  try {
    if (!session.node_refusal()) session.open_driver();
    return session.node_refusal();
  } catch (const RouteUnavailable& failure) {
    return share(failure.reason());
  }
}

constexpr size_t any = std::numeric_limits<size_t>::max();

struct Number {
  const char* key;
  size_t default_value, min, max;
};

enum NumberKey : std::uint8_t {
  max_direct_io = 5,
  device_cache,
  buffer_cache,
  pinned,
  batch_size,
  poll_threshold,
  batch_timeout,
};

constexpr std::array<Number, 12> number_table{{
    {"profile.cufile_stats", 0, 0, 3},
    {"execution.max_io_queue_depth", 128, 0, any},
    {"execution.max_io_threads", 4, 0, any},
    {"execution.min_io_threshold_size_kb", 8192, 0, any},
    {"execution.max_request_parallelism", 4, 0, any},
    {"properties.max_direct_io_size_kb", 16384, 0, any},
    {"properties.max_device_cache_size_kb", 131072, 0, any},
    {"properties.per_buffer_cache_size_kb", 1024, 0, any},
    {"properties.max_device_pinned_mem_size_kb", 33554432, 0, any},
    {"properties.io_batchsize", 128, 1, any},
    {"properties.poll_mode_max_size_kb", 4, 0, any},
    {"properties.batch_io_timeout_ms", 0, 0, any},
}};

constexpr std::array<std::pair<const char*, bool>, 12> flag_table{{
    {"properties.use_poll_mode", false},
    {"properties.allow_compat_mode", true},
    {"properties.force_compat_mode", false},
    {"miscellaneous.api_check_aggressive", false},
    {"execution.parallel_io", true},
    {"profile.nvtx", false},
    {"properties.allow_system_memory", true},
    {"properties.use_pci_p2pdma", false},
    {"properties.prefer_iouring", false},
    {"properties.force_odirect_mode", false},
    {"miscellaneous.skip_topology_detection", false},
    {"miscellaneous.stream_memops_bypass", false},
}};

constexpr std::array<std::pair<const char*, const char*>, 3> text_table{
    {{"logging.level", "ERROR"}, {"logging.file", ""}, {"logging.dir", ""}}};

template <class Table>
auto& at(Table& table, int key) {
  expect(key >= 0 && key < std::ssize(table));
  return table.at(static_cast<size_t>(key));
}

Status set_size_in_kib(NumberKey key, size_t kib) {
  expect(kib % 4 == 0, unsupported_limit);
  return cuFileSetParameterSizeT(key, kib);
}

}  // namespace

Process& process() {
  static auto& each = *new PerProcess<Process>;
  return each.get();
}

const Calls* Process::nvidia_as_opened() {
  return is_open && try_to_open(session) ? nullptr : nvidia();
}

void Process::check_compat_mode() {
  if (parameters.allows_compat()) return;
  const SharedReason refusal = try_to_open(session);
  if (!refusal) return;
  recorder.not_direct(*refusal);
  throw Failure(driver_not_initialized);
}

// NVIDIA's driver is slow to open, so it is opened only when a file or a call needs it.
Status cuFileDriverOpen() {
  process().check_compat_mode();
  ++process().opens;
  process().is_open = true;
  return {};
}

// Handles and buffers stay registered, because other code in the program may still use them.
Status cuFileDriverClose_v2() {
  std::atomic<long>& opens = process().opens;
  for (long count = opens; count > 0 && !opens.compare_exchange_weak(count, count - 1);) {
  }
  process().is_open = opens > 0;
  return {};
}

Status cuFileDriverClose() { return cuFileDriverClose_v2(); }
long cuFileUseCount() { return process().opens; }

Status cuFileGetVersion(int* version) {
  expect(version != nullptr);
  *version = 1150;
  return {};
}

Parameters::Parameters() {
  const Config config;
  for (size_t i = 0; i < numbers.size(); ++i) {
    numbers.at(i) =
        config.number(number_table.at(i).key).value_or(number_table.at(i).default_value);
  }
  for (size_t i = 0; i < flags.size(); ++i) {
    flags.at(i) = config.flag(flag_table.at(i).first).value_or(flag_table.at(i).second);
  }
  for (size_t i = 0; i < texts.size(); ++i) {
    texts.at(i) = config.text(text_table.at(i).first).value_or(text_table.at(i).second);
  }
}

Status cuFileGetParameterSizeT(int key, size_t* value) {
  expect(value != nullptr);
  *value = at(process().parameters.numbers, key);
  return {};
}

Status cuFileSetParameterSizeT(int key, size_t value) {
  expect(value >= at(number_table, key).min && value <= at(number_table, key).max);
  at(process().parameters.numbers, key) = value;
  if (key == 0) cuFileSetStatsLevel(static_cast<int>(value));
  return {};
}

Status cuFileGetParameterMinMaxValue(int key, size_t* min, size_t* max) {
  expect(min != nullptr && max != nullptr);
  *min = at(number_table, key).min;
  *max = at(number_table, key).max;
  return {};
}

Status cuFileGetParameterBool(int key, bool* value) {
  expect(value != nullptr);
  *value = at(process().parameters.flags, key);
  return {};
}

Status cuFileSetParameterBool(int key, bool value) {
  at(process().parameters.flags, key) = value;
  return {};
}

Status cuFileGetParameterString(int key, char* text, int capacity) {
  const std::lock_guard lock(process().parameters.texts_mutex);
  const std::string& value = at(process().parameters.texts, key);
  expect(text != nullptr && capacity > std::ssize(value));
  text[value.copy(text, value.size())] = '\0';
  return {};
}

Status cuFileSetParameterString(int key, const char* text) {
  expect(text != nullptr);
  const std::lock_guard lock(process().parameters.texts_mutex);
  at(process().parameters.texts, key) = text;
  return {};
}

// A driver version of 0 and an empty set of file systems tell the program that nvidia-fs is absent.
Status cuFileDriverGetProperties(Properties* properties) {
  expect(properties != nullptr);
  const Parameters& parameters = process().parameters;
  const auto narrow = [&](NumberKey key) {
    return static_cast<unsigned>(
        std::min<size_t>(parameters.numbers.at(key), std::numeric_limits<unsigned>::max()));
  };
  constexpr unsigned batches_streams_and_parallel_io = 0b1110;
  *properties = {
      .poll_threshold_kib = parameters.numbers[poll_threshold],
      .max_direct_io_kib = parameters.numbers[max_direct_io],
      .controls = (parameters.flags[0] ? 1U : 0U) | (parameters.allows_compat() ? 2U : 0U),
      .features = batches_streams_and_parallel_io,
      .device_cache_kib = narrow(device_cache),
      .buffer_cache_kib = narrow(buffer_cache),
      .pinned_kib = narrow(pinned),
      .batch_size = narrow(batch_size),
      .batch_timeout_ms = narrow(batch_timeout)};
  return {};
}

Status cuFileDriverSetPollMode(bool poll, size_t kib) {
  set_size_in_kib(poll_threshold, kib);
  return cuFileSetParameterBool(0, poll);
}

Status cuFileDriverSetMaxDirectIOSize(size_t kib) { return set_size_in_kib(max_direct_io, kib); }
Status cuFileDriverSetMaxCacheSize(size_t kib) { return set_size_in_kib(device_cache, kib); }
Status cuFileDriverSetMaxPinnedMemSize(size_t kib) { return cuFileSetParameterSizeT(pinned, kib); }

}  // namespace headrace::dropin
