#include <fmt/core.h>

#include "headrace/detail/packing.hpp"
#include "headrace/headrace.hpp"
#include "reporting.hpp"
#include "terminal.hpp"

namespace headrace::cli {
namespace {

void print_repacked(const Arguments& arguments, const char* done, const detail::Repacked& result) {
  if (arguments.json) {
    Json json = Json::parse(result.copied.report.to_json());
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
  const auto estimate = with_progress("Sampling", [&](const detail::Progress& progress) {
    return detail::estimate_packing(arguments.path, codec, storage_rate, progress);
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
                       {"threads", estimate.threads}});
  }
  fmt::print("{}: from storage of {}, the packed model would load at {}\n",
             bold(estimate.pays ? "Packing pays" : "Packing does not pay"),
             format_rate(storage_rate), format_rate(estimate.load_rate));
  fmt::print("  With {}, {} would take {:.3f} of its size, judged by {} of it\n", to_string(codec),
             format_bytes(estimate.bytes), estimate.ratio, format_bytes(estimate.sampled_bytes));
  fmt::print("  One core packs {} and decodes {}; a load decodes on {}\n",
             format_rate(estimate.pack_rate), format_rate(estimate.decode_rate), estimate.threads);
}

}  // namespace

void run_pack(const Arguments& arguments) {
  const Codec codec = parse_codec(arguments.pack.codec);
  if (arguments.pack.estimate) return run_estimate(arguments, codec);
  if (arguments.destination.empty())
    throw Error(ErrorKind::argument, "pack needs OUT, or else --estimate");
  print_repacked(arguments, "Packed", with_progress("Packing", [&](const detail::Progress& told) {
                   return detail::pack(arguments.path, arguments.destination, codec, told);
                 }));
}

void run_unpack(const Arguments& arguments) {
  print_repacked(arguments, "Unpacked",
                 with_progress("Unpacking", [&](const detail::Progress& told) {
                   return detail::unpack(arguments.path, arguments.destination, told);
                 }));
}

}  // namespace headrace::cli
