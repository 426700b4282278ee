#include "codec/gdeflate.hpp"

#include <array>
#include <cstring>
#include <vector>

#include "node/library_search.hpp"
#include "util/arithmetic.hpp"
#include "util/error.hpp"

namespace headrace::codec {
namespace {

using Size = std::size_t;

constexpr Size largest_block = 64 * KiB;
constexpr int level = 1;

// These are C++ functions in nvcomp::gdeflate, so the mangled names fix their parameters. They can
// throw.
struct Calls {
  void (*bound)(Size block, Size* bound) = nullptr;
  void (*compress)(const void* const* in, const Size* in_sizes, Size largest, Size count,
                   void* const* out, Size* out_sizes, int level) = nullptr;
  void (*decompress)(const void* const* in, const Size* in_sizes, Size count, void* const* out,
                     Size* room, Size* out_sizes) = nullptr;
  std::optional<std::string> failure;
};

Calls load() {
  constexpr std::array<std::string_view, 2> names{"libnvcomp_cpu.so.6", "libnvcomp_cpu.so.5"};
  constexpr std::array<std::string_view, 1> folders{"libnvcomp/lib64"};
  Calls calls;
  calls.failure = node::bind_library(node::library_candidates(names, folders), [&](void* library) {
    const std::string prefix = "_ZN6nvcomp8gdeflate";
    return node::find_function(library, prefix + "32compressCPUGetMaxOutputChunkSizeEmPm",
                               calls.bound) &&
           node::find_function(library, prefix + "11compressCPUEPKPKvPKmmmPKPvPmi",
                               calls.compress) &&
           node::find_function(library, prefix + "13decompressCPUEPKPKvPKmmPKPvPmSA_",
                               calls.decompress);
  });
  return calls;
}

const Calls& calls() {
  static const Calls& loaded = *new Calls(load());
  return loaded;
}

class Gdeflate final : public Compressor {
 public:
  Gdeflate() {
    Size bound = 0;
    calls().bound(largest_block, &bound);
    compressed_.resize(bound);
  }

  Size compress(std::span<const std::byte> block, Content /*content*/,
                std::span<std::byte> out) override {
    const void* const in = block.data();
    const Size in_size = block.size();
    void* const to = compressed_.data();
    Size size = 0;
    calls().compress(&in, &in_size, largest_block, 1, &to, &size, level);
    if (size > out.size()) return 0;
    std::memcpy(out.data(), to, size);
    return size;
  }

  bool decompress(std::span<const std::byte> block, std::span<std::byte> out) override {
    const void* const in = block.data();
    const Size in_size = block.size();
    void* const to = out.data();
    Size room = out.size();
    Size size = 0;
    try {
      calls().decompress(&in, &in_size, 1, &to, &room, &size);
    } catch (const std::runtime_error&) {
      return false;
    }
    return size == out.size();
  }

 private:
  std::vector<std::byte> compressed_;
};

}  // namespace

void require_gdeflate(std::string_view subject) {
  if (!calls().failure) return;
  throw Error(ErrorKind::format,
              fmt::format("{}: the codec gdeflate needs NVIDIA's nvCOMP, and libnvcomp_cpu cannot "
                          "be loaded{}; run 'pip install nvidia-libnvcomp-cu13'",
                          subject, *calls().failure),
              ErrorCause::unsupported);
}

std::unique_ptr<Compressor> make_gdeflate() { return std::make_unique<Gdeflate>(); }

}  // namespace headrace::codec
