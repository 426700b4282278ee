#include "test_model.hpp"

#include <fcntl.h>
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <fstream>

#include "device/convert.hpp"
#include "util/arithmetic.hpp"
#include "util/handles.hpp"

namespace headrace::test {
namespace {

float decode(const char* at, DType dtype, DType to = DType::f32) {
  float value = 0;
  device::visit_cast_source(dtype, to, [&]<class Format>(Format) {
    typename Format::Bits bits{};
    std::memcpy(&bits, at, sizeof bits);
    value = Format::decode(bits);
  });
  return value;
}

void append_converted(Bytes& out, const char* element, DType from, DType to) {
  if (from == to) {
    out.append(element, bit_width(from) / 8);
    return;
  }
  device::visit_cast_target(to, [&]<class Format>(Format) {
    const auto bits = Format::encode(decode(element, from, to));
    out.append(reinterpret_cast<const char*>(&bits), sizeof bits);
  });
}

std::vector<std::uint64_t> indices_of(const Slice& slice, std::uint64_t size) {
  const auto count = static_cast<std::int64_t>(size);
  const auto bound = [&](std::int64_t at) {
    return std::clamp<std::int64_t>(at < 0 ? at + count : at, 0, count);
  };
  std::vector<std::uint64_t> indices;
  for (auto i = bound(slice.start.value_or(0)); i < bound(slice.stop.value_or(count));
       i += slice.step) {
    indices.push_back(static_cast<std::uint64_t>(i));
  }
  return indices;
}

}  // namespace

Folder::Folder(const fs::path& parent) {
  std::string name = parent / "headrace-test-XXXXXX";
  if (mkdtemp(name.data()) == nullptr) throw std::system_error(errno, std::generic_category());
  path_ = name;
}

Folder::~Folder() {
  std::error_code ignored;
  fs::remove_all(path_, ignored);
}

fs::path Folder::write(const fs::path& name, const Bytes& content) const {
  fs::path file = path_ / name;
  fs::create_directories(file.parent_path());
  if (!(std::ofstream(file, std::ios::binary) << content).flush())
    throw std::runtime_error("cannot write");
  // Tests count on the file being in the page cache, which NFS may empty after a write.
  std::ifstream(file, std::ios::binary).ignore(std::ssize(content));
  return file;
}

std::uint64_t pick(Random& random, std::uint64_t min, std::uint64_t max) {
  return min + random() % (max - min + 1);
}

Bytes random_bytes(Random& random, std::uint64_t size) {
  Bytes bytes(align_up(size, 8), '\0');
  std::uint64_t state = random();
  for (char *at = bytes.data(), *end = at + bytes.size(); at != end; at += 8) {
    state = state * 6364136223846793005U + 1442695040888963407U;
    const std::uint64_t word = state ^ state >> 29U;
    std::memcpy(at, &word, 8);
  }
  bytes.resize(size);
  return bytes;
}

Stored random_tensor(Random& random, TensorInfo info) {
  Bytes bytes = random_bytes(random, info.bytes());
  return {std::move(info), std::move(bytes)};
}

TestModel mixed_model(Random& random, unsigned tensors) {
  constexpr std::array dtypes{DType::u8,      DType::i16,     DType::i64,    DType::c64,
                              DType::f16,     DType::bf16,    DType::f32,    DType::f64,
                              DType::f8_e4m3, DType::f8_e5m2, DType::f8_e8m0};
  TestModel model;
  for (unsigned i = 0; i < tensors; ++i) {
    Shape shape(pick(random, 0, 4));
    for (std::uint64_t& size : shape) size = pick(random, 0, 9);
    if (i % 8 == 3) shape = {pick(random, 100, 300), pick(random, 200, 400)};
    if (i % 16 == 5) shape = {2, 3, 3, 2, 3, 3, 2, 3, 3};
    model.push_back(
        random_tensor(random, {fmt::format("t{}", i), dtypes.at(random() % dtypes.size()), shape}));
  }
  return model;
}

TestModel even_model(unsigned tensors, std::uint64_t bytes_each) {
  Random random(tensors);
  TestModel model;
  for (unsigned i = 0; i < tensors; ++i) {
    model.push_back(random_tensor(random, {fmt::format("t{:05}", i), DType::u8, {bytes_each}}));
  }
  return model;
}

std::vector<Slice> random_slices(Random& random, const Shape& shape) {
  std::vector<Slice> slices(pick(random, 0, shape.size()));
  for (std::size_t d = 0; d < slices.size(); ++d) {
    const auto near_end = [&] { return static_cast<std::int64_t>(pick(random, 0, shape[d] / 3)); };
    if (random() % 2 == 0) slices[d].start = near_end();
    if (random() % 2 == 0) slices[d].stop = random() % 2 == 0 ? -1 - near_end() : 1000;
    if (random() % 2 == 0) slices[d].step = static_cast<std::int64_t>(pick(random, 2, 3));
  }
  return slices;
}

Bytes with_length(const std::string& header) {
  const std::uint64_t size = header.size();
  return Bytes(reinterpret_cast<const char*>(&size), sizeof size) + header;
}

Bytes serialise(const TestModel& model) {
  std::string header = R"({"__metadata__":{"made":"by a test"})";
  Bytes data;
  for (const auto& [info, bytes] : model) {
    header += fmt::format(R"(,"{}":{{"dtype":"{}","shape":[{}],"data_offsets":[{},{}]}})",
                          info.name, to_string(info.dtype), fmt::join(info.shape, ","), data.size(),
                          data.size() + bytes.size());
    data += bytes;
  }
  return with_length(header + "}") + data;
}

Stored expected(const Stored& tensor, const std::vector<Slice>& slices,
                std::optional<DType> dtype) {
  Stored result{tensor.info, {}};
  if (dtype && device::is_cast_source(tensor.info.dtype)) result.info.dtype = *dtype;
  std::vector<std::uint64_t> elements{0};
  for (std::size_t d = 0; d < tensor.info.shape.size(); ++d) {
    const auto indices = indices_of(d < slices.size() ? slices[d] : Slice{}, tensor.info.shape[d]);
    result.info.shape[d] = indices.size();
    std::vector<std::uint64_t> deeper;
    for (const std::uint64_t outer : elements) {
      for (const std::uint64_t index : indices)
        deeper.push_back(outer * tensor.info.shape[d] + index);
    }
    elements = std::move(deeper);
  }
  for (const std::uint64_t element : elements) {
    append_converted(result.bytes, &tensor.bytes[element * bit_width(tensor.info.dtype) / 8],
                     tensor.info.dtype, result.info.dtype);
  }
  return result;
}

testing::AssertionResult same_values(const Bytes& actual, const Bytes& wanted, DType dtype) {
  if (actual == wanted) return testing::AssertionSuccess();
  if (actual.size() != wanted.size()) {
    return testing::AssertionFailure() << actual.size() << " bytes, not " << wanted.size();
  }
  const std::size_t width = std::max(1U, bit_width(dtype) / 8);
  for (std::size_t at = 0; at < actual.size(); at += width) {
    if (std::memcmp(&actual[at], &wanted[at], width) == 0) continue;
    if (std::isnan(decode(&actual[at], dtype)) && std::isnan(decode(&wanted[at], dtype))) continue;
    return testing::AssertionFailure() << "they differ at byte " << at << " of " << actual.size();
  }
  return testing::AssertionSuccess();
}

Bytes read_file(const fs::path& path) {
  Bytes bytes(fs::file_size(path), '\0');
  std::ifstream(path, std::ios::binary).read(bytes.data(), std::ssize(bytes));
  return bytes;
}

bool evict(const fs::path& path, std::uint64_t offset) {
  const Descriptor file(::open(path.c_str(), O_RDONLY));
  fdatasync(file.get());
  posix_fadvise(file.get(), static_cast<off_t>(offset), 0, POSIX_FADV_DONTNEED);
  return cached_bytes(path) <= offset;
}

std::uint64_t cached_bytes(const fs::path& path) {
  const Descriptor file(::open(path.c_str(), O_RDONLY));
  const Mapping view(fs::file_size(path), PROT_READ, MAP_SHARED, file.get());
  std::vector<unsigned char> pages(view.bytes().size() / page_size() + 1);
  mincore(view.bytes().data(), view.bytes().size(), pages.data());
  return page_size() * static_cast<std::uint64_t>(std::ranges::count(pages, 1));
}

std::vector<std::string> codes(const std::vector<Reason>& reasons) {
  std::vector<std::string> result(reasons.size());
  std::ranges::transform(reasons, result.begin(), &Reason::code);
  return result;
}

testing::AssertionResult fails(const std::function<void()>& job, ErrorKind kind,
                               std::string_view text) {
  try {
    job();
  } catch (const Error& error) {
    const bool right =
        error.kind() == kind && std::string_view(error.what()).find(text) != std::string_view::npos;
    return testing::AssertionResult(right)
           << "the error, of kind " << static_cast<int>(error.kind()) << ", was: " << error.what();
  }
  return testing::AssertionFailure() << "it did not fail";
}

}  // namespace headrace::test
