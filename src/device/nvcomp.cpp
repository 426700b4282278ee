#include "device/nvcomp.hpp"

#include <algorithm>
#include <array>

#include "codec/compressor.hpp"
#include "codec/frame.hpp"
#include "node/library_search.hpp"
#include "util/error.hpp"
#include "util/reason.hpp"

namespace headrace::device::nvcomp {
namespace {

using Size = std::size_t;

// Every codec's options have this size, and zeros are their defaults.
struct Choices {
  int backend = 2;  // kernels: a hardware engine reports no errors, and needs special memory
  std::array<int, 15> others{};
};

struct Decompressor {
  // Version 5 takes no stream, and ignores the argument.
  int (*temporary_size)(Size count, Size largest, Choices, Size* size, Size total,
                        void* stream) = nullptr;
  int (*decompress)(const std::byte* const* inputs, const Size* input_sizes,
                    const Size* output_sizes, Size* sizes_made, Size count, void* temporary,
                    Size size, std::byte* const* outputs, Choices, int* statuses,
                    void* stream) = nullptr;
};

struct Library {
  std::array<Decompressor, codec::codec_count> decompressors;  // in the order of the enumeration
  std::optional<std::string> failure;
};

// Version 4 has functions of the same names, with other parameters.
unsigned major_version(void* library) {
  int (*describe)(std::uint32_t* versions) = nullptr;
  std::array<std::uint32_t, 2> versions{};  // its own, and CUDA's
  const bool answers = node::find_function(library, "nvcompGetProperties", describe) &&
                       describe(versions.data()) == 0;
  return answers ? versions[0] / 1000 : 0;
}

bool bind(void* library, unsigned version, std::string_view codec, Decompressor& calls) {
  const std::string prefix = fmt::format("nvcompBatched{}Decompress", codec);
  int (*get_alignments)(Choices, Size* alignments) = nullptr;
  std::array<Size, 3> alignments{};  // of inputs, outputs and temporary memory
  return node::find_function(library, prefix + (version == 5 ? "GetTempSizeAsync" : "GetTempSize"),
                             calls.temporary_size) &&
         node::find_function(library, prefix + "Async", calls.decompress) &&
         node::find_function(library, prefix + "GetRequiredAlignments", get_alignments) &&
         get_alignments({}, alignments.data()) == 0 &&
         std::ranges::max(alignments) <= codec::frame_alignment;
}

Library load() {
  constexpr std::array<std::string_view, 2> names{"libnvcomp.so.6", "libnvcomp.so.5"};
  constexpr std::array<std::string_view, 1> folders{"libnvcomp/lib64"};
  Library loaded;
  loaded.failure = node::bind_library(node::library_candidates(names, folders), [&](void* library) {
    const unsigned version = major_version(library);
    auto& [zstd, lz4, gdeflate] = loaded.decompressors;
    return (version == 5 || version == 6) && bind(library, version, "Zstd", zstd) &&
           bind(library, version, "LZ4", lz4) && bind(library, version, "Gdeflate", gdeflate);
  });
  return loaded;
}

const Library& library() {
  static const Library& loaded = *new Library(load());
  if (!loaded.failure) return loaded;
  throw RouteUnavailable(
      {"no_nvcomp",
       fmt::format("NVIDIA's libnvcomp cannot be loaded{}, so the CPU decodes.", *loaded.failure),
       "Run 'pip install nvidia-libnvcomp-cu13'."});
}

const Decompressor& decompressor(Codec codec) {
  return library().decompressors.at(static_cast<std::size_t>(codec));
}

}  // namespace

void require() { library(); }

Size temporary_size(Codec codec, Size planes, Size bytes, void* stream) {
  Size size = 0;
  check(decompressor(codec).temporary_size(planes, codec::frame_size, {}, &size, bytes, stream));
  return size;
}

void decompress(Codec codec, const Batch& batch, std::byte* temporary, Size size, void* stream) {
  check(decompressor(codec).decompress(batch.inputs, batch.input_sizes, batch.output_sizes,
                                       batch.sizes_made, batch.count, temporary, size,
                                       batch.outputs, {}, batch.statuses, stream));
}

void check(int status) {
  if (status != 0)
    throw RouteUnavailable(rejected_frames(fmt::format("nvCOMP gave error {}", status)));
}

}  // namespace headrace::device::nvcomp
