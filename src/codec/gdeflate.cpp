#include "codec/gdeflate.hpp"

#include <array>
#include <atomic>

#include "node/library_search.hpp"
#include "util/error.hpp"
#include "util/fork.hpp"

namespace headrace::codec {
namespace {

using Size = std::size_t;

std::atomic<bool> is_gdeflate_trusted = false;

// The function is C++, in nvcomp::gdeflate, so its mangled name fixes its parameters. It can throw.
struct Calls {
  void (*decompress)(const void* const* in, const Size* in_sizes, Size count, void* const* out,
                     Size* room, Size* out_sizes) = nullptr;
  std::optional<std::string> failure;
};

Calls load() {
  constexpr std::array<std::string_view, 2> names{"libnvcomp_cpu.so.6", "libnvcomp_cpu.so.5"};
  constexpr std::array<std::string_view, 1> folders{"libnvcomp/lib64"};
  Calls calls;
  calls.failure = node::bind_library(node::library_candidates(names, folders), [&](void* library) {
    return node::find_function(library, "_ZN6nvcomp8gdeflate13decompressCPUEPKPKvPKmmPKPvPmSA_",
                               calls.decompress);
  });
  return calls;
}

const Calls& calls() {
  return made_once([] { return load(); });
}

class Gdeflate final : public Compressor {
 public:
  Size compress(std::span<const std::byte> /*block*/, Content /*content*/,
                std::span<std::byte> /*out*/) override {
    throw std::logic_error("gdeflate is never written");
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
};

}  // namespace

void trust_gdeflate() { is_gdeflate_trusted = true; }

void require_gdeflate(std::string_view file) {
  if (!is_gdeflate_trusted) {
    throw Error(
        ErrorKind::format,
        fmt::format("{}: has the codec gdeflate, whose decoder is not safe on crafted files; "
                    "if you trust the file, convert it, or the model or run that it belongs "
                    "to, with 'headrace pack SOURCE OUT --trust-gdeflate', where OUT may be SOURCE",
                    file),
        ErrorCause::unsupported);
  }
  if (!calls().failure) return;
  throw Error(ErrorKind::format,
              fmt::format("{}: the codec gdeflate needs NVIDIA's nvCOMP, and libnvcomp_cpu cannot "
                          "be loaded{}; run 'pip install nvidia-libnvcomp-cu13'",
                          file, *calls().failure),
              ErrorCause::unsupported);
}

std::unique_ptr<Compressor> make_gdeflate() { return std::make_unique<Gdeflate>(); }

}  // namespace headrace::codec
