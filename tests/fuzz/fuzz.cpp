#include "fuzz.hpp"

#include <cstdlib>
#include <map>

#include "util/error.hpp"

namespace headrace::fuzz {

bool accepts(std::string_view target, std::string_view input) {
  static const std::map<std::string_view, void (*)(std::string_view)> targets{
      {"safetensors", safetensors},
      {"packed", packed},
      {"index", index},
      {"manifest", manifest},
      {"npy", npy},
      {"config", config},
      {"job_file", job_file},
      {"http", http},
      {"s3", s3},
      {"gguf", model_file},
      {"torch", model_file},
      {"dcp", dcp},
      {"ans", ans}};
  try {
    targets.at(target)(input);
    return true;
  } catch (const Error& error) {
    const std::string_view message = error.what();
    insist(!message.empty() && message.find_first_of("\n\r\x1b") == std::string_view::npos,
           "an error is one line of text");
    return false;
  }
}

void insist(bool holds, std::string_view claim) {
  if (holds) return;
  fmt::print(stderr, "untrue: {}\n", claim);
  std::abort();
}

format::ReadExtent reader_of(std::string_view input) {
  return [input](Extent extent) {
    insist(extent.offset <= input.size() && extent.size <= input.size() - extent.offset,
           "reads stay within the file");
    return std::string(input.substr(extent.offset, extent.size));
  };
}

format::FileProbe input_probe(std::string_view input) {
  return {"input", input.size(), input.substr(0, format::sniff_size), reader_of(input)};
}

MemoryFile::MemoryFile(std::string_view input) : file_(::memfd_create("input", MFD_CLOEXEC)) {
  insist(std::cmp_equal(::write(file_.get(), input.data(), input.size()), input.size()),
         "the input is written");
}

std::string MemoryFile::path() const { return fmt::format("/proc/self/fd/{}", file_.get()); }

}  // namespace headrace::fuzz
