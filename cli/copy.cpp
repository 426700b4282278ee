// The commands that copy files: `cp`, `pack` and `unpack`.
#include <fmt/core.h>

#include "engine/report_json.hpp"
#include "headrace/headrace.hpp"
#include "reporting.hpp"
#include "terminal.hpp"
#include "tools/copy/copy.hpp"
#include "tools/copy/repack.hpp"

namespace headrace::cli {
namespace {

using storage::Location;
using tools::copy::CopyProgress;

void print_repacked(const Arguments& arguments, const char* done,
                    const tools::copy::RepackResult& result) {
  if (arguments.json) {
    Json json = engine::report_json(result.copied.report);
    json["original_bytes"] = result.original_bytes;
    json["packed_bytes"] = result.packed_bytes;
    return print_json(json);
  }
  print_copied(done, result.copied);
  fmt::print("  Packed, {} takes {}: {:.3f} of its size\n", format_bytes(result.original_bytes),
             format_bytes(result.packed_bytes),
             static_cast<double>(result.packed_bytes) / static_cast<double>(result.original_bytes));
}

void run_estimate(const Arguments& arguments, Codec codec) {
  const double storage_rate = rate_from(arguments.pack.storage_rate, "--storage-rate");
  const DeviceId device = device_from(arguments);
  const auto estimate = with_progress("Sampling", [&](const CopyProgress& progress) {
    return tools::copy::estimate_packing(Location::parse(arguments.path), codec, device,
                                         storage_rate, progress);
  });
  if (arguments.json) {
    return print_json({{"pays", estimate.pays},
                       {"codec", to_string(codec)},
                       {"ratio", estimate.ratio},
                       {"bytes", estimate.bytes},
                       {"sampled_bytes", estimate.sampled_bytes},
                       {"storage_rate", storage_rate},
                       {"load_rate", estimate.load_rate},
                       {"pack_rate", estimate.pack_rate},
                       {"decode_rate", estimate.decode_rate},
                       {"threads", estimate.threads},
                       {"device", to_string(device)},
                       {"decoder", estimate.decodes_on_gpu ? "gpu" : "cpu"},
                       {"max_load_rate", estimate.max_load_rate}});
  }
  fmt::print("{}: from storage of {}, the packed model would load at {}\n",
             bold(estimate.pays ? "Packing pays" : "Packing does not pay"),
             format_rate(storage_rate), format_rate(estimate.load_rate));
  fmt::print("  With {}, {} would take {:.3f} of its size, judged by {} of it\n", to_string(codec),
             format_bytes(estimate.bytes), estimate.ratio, format_bytes(estimate.sampled_bytes));
  fmt::print("  From host memory to {}, decoded by {}, it loads at {}\n", to_string(device),
             estimate.decodes_on_gpu ? "the GPU" : fmt::format("{} threads", estimate.threads),
             format_rate(estimate.max_load_rate));
  fmt::print("  One core packs {} and decodes {}\n", format_rate(estimate.pack_rate),
             format_rate(estimate.decode_rate));
}

}  // namespace

void run_copy(const Arguments& arguments) {
  run_copying(arguments, "Copying", "Copied", [&](const CopyProgress& progress) {
    return tools::copy::copy_files(Location::parse(arguments.path),
                                   Location::parse(arguments.destination), progress);
  });
}

void run_pack(const Arguments& arguments) {
  const Codec codec = parse_codec(arguments.pack.codec);
  if (arguments.pack.estimate) return run_estimate(arguments, codec);
  if (arguments.destination.empty())
    throw Error(ErrorKind::argument, "pack needs OUT, or else --estimate");
  const auto pack = [&](const CopyProgress& progress) {
    return tools::copy::pack_files(Location::parse(arguments.path),
                                   Location::parse(arguments.destination), codec, progress);
  };
  print_repacked(arguments, "Packed", with_progress("Packing", pack));
}

void run_unpack(const Arguments& arguments) {
  const auto unpack = [&](const CopyProgress& progress) {
    return tools::copy::unpack_files(Location::parse(arguments.path),
                                     Location::parse(arguments.destination), progress);
  };
  print_repacked(arguments, "Unpacked", with_progress("Unpacking", unpack));
}

}  // namespace headrace::cli
