// A format that is added from outside the library, and tensors that are stored with strides.
#include <fmt/format.h>

#include <algorithm>
#include <sstream>

#include "format/format.hpp"
#include "rig.hpp"

namespace headrace::test {
namespace {

// A toy file begins with a page of text: "TOY", a line "file NAME" for each other file, and a line
// "tensor NAME DTYPE FILE OFFSET" for each tensor, followed by a size and a stride a dimension.
constexpr std::uint64_t toy_header_size = 4096;

bool sniff_toy(std::string_view start) { return start.starts_with("TOY\n"); }

format::TensorIndex parse_toy(const format::FileProbe& file, bool /*wants_checksums*/) {
  format::TensorIndex index{.metadata = Metadata{{"format", "toy"}}};
  std::istringstream lines(file.read({0, toy_header_size}));
  for (std::string line; std::getline(lines, line);) {
    std::istringstream words(line);
    std::string kind;
    words >> kind;
    if (kind == "file") words >> index.other_files.emplace_back();
    if (kind != "tensor") continue;
    format::IndexEntry& entry = index.entries.emplace_back();
    std::string dtype;
    words >> entry.info.name >> dtype >> entry.file >> entry.offset;
    entry.info.dtype = find_dtype(dtype).value();
    for (std::uint64_t size = 0, stride = 0; words >> size >> stride;) {
      entry.info.shape.push_back(size);
      entry.strides.push_back(stride);
    }
  }
  return index;
}

constexpr std::array<std::string_view, 1> toy_extensions{".toy"};
constexpr format::Format toy_format{toy_extensions, sniff_toy, parse_toy};

Bytes toy_file(const std::vector<format::IndexEntry>& entries, const Bytes& data,
               const std::string& more_lines = "") {
  Bytes text = "TOY\n" + more_lines;
  for (const auto& [info, offset, strides, file, fault] : entries) {
    text += fmt::format("tensor {} {} {} {}", info.name, to_string(info.dtype), file, offset);
    for (std::size_t d = 0; d < strides.size(); ++d)
      text += fmt::format(" {} {}", info.shape[d], strides[d]);
    text += '\n';
  }
  text.resize(toy_header_size, ' ');
  return text + data;
}

// An entry's elements in row-major order, copied from the file one at a time.
Stored gathered(const format::IndexEntry& entry, const Bytes& file) {
  std::vector<std::uint64_t> offsets{entry.offset};
  for (std::size_t d = 0; d < entry.strides.size(); ++d) {
    std::vector<std::uint64_t> deeper;
    for (const std::uint64_t outer : offsets) {
      for (std::uint64_t i = 0; i < entry.info.shape[d]; ++i)
        deeper.push_back(outer + i * entry.strides[d]);
    }
    offsets = std::move(deeper);
  }
  Stored tensor{entry.info, {}};
  for (const std::uint64_t offset : offsets)
    tensor.bytes.append(file, offset, bit_width(entry.info.dtype) / 8);
  return tensor;
}

// Views of one storage, as torch.save keeps them.
std::vector<format::IndexEntry> views_of_one_storage() {
  constexpr std::uint64_t at = toy_header_size;
  return {
      {{"dense", DType::f32, {300, 400}}, at, {1600, 4}},
      {{"tied", DType::f32, {300, 400}}, at, {1600, 4}},
      {{"transposed", DType::f32, {400, 300}}, at, {4, 1600}},
      {{"rows", DType::f32, {50, 400}}, at + 16000, {1600, 4}},
      {{"columns", DType::f32, {300, 7}}, at + 40, {1600, 12}},
      {{"diagonal", DType::f32, {300}}, at, {1604}},
      {{"permuted", DType::bf16, {5, 30, 4, 20}}, at + 1, {2, 800, 10, 40}},
      {{"expanded", DType::f16, {6, 100, 3}}, at + 2, {0, 2, 0}},
      {{"windows", DType::i16, {200, 16}}, at, {8, 2}},
      {{"interleaved", DType::u8, {9, 8}}, at, {5, 7}},
      {{"scalar", DType::f64, {}}, at + 8, {}},
      {{"empty", DType::f32, {0, 3}}, at, {4, 400}},
  };
}

class ToyFormat : public Rig {
 protected:
  const format::ScopedFormat added{toy_format};
  const std::vector<format::IndexEntry> entries = views_of_one_storage();
  const Bytes content = toy_file(entries, random_bytes(random, 480'000));
  const fs::path toy = folder.write("weights.toy", content);
};

TEST_P(ToyFormat, IsFoundInAFolderAndLoadsOnEveryRoute) {
  TestModel wanted;
  for (const format::IndexEntry& entry : entries) wanted.push_back(gathered(entry, content));
  for (const Route route : every_route) {
    const Loaded loaded = load(folder.path(), options(route));
    expect_model(loaded, wanted);
    EXPECT_EQ(loaded.metadata.at("format"), "toy");
    EXPECT_FALSE(loaded.report.verified);
  }
}

TEST_P(ToyFormat, SlicesAndConverts) {
  const std::array<std::optional<DType>, 3> dtypes{std::nullopt, DType::bf16, DType::f64};
  for (std::size_t round = 0; round < 9; ++round) {
    LoadOptions chosen = options(every_route.at(round % 3));
    chosen.dtype = dtypes.at(round / 3);
    TestModel wanted;
    for (const format::IndexEntry& entry : entries) {
      const auto& slices = chosen.slices[entry.info.name] = random_slices(random, entry.info.shape);
      wanted.push_back(expected(gathered(entry, content), slices, chosen.dtype));
    }
    expect_model(load(toy, chosen), wanted);
  }
}

TEST_P(ToyFormat, IsReadOneTensorAtATime) {
  Reader reader(toy, options());
  for (const TensorInfo& tensor : reader.tensors()) {
    const auto entry = std::ranges::find(
        entries, tensor.name, [](const format::IndexEntry& each) { return each.info.name; });
    expect_tensor(reader.get_tensor(tensor.name), gathered(*entry, content));
  }
}

TEST_P(ToyFormat, TiedTargetsOfOneStorageAreNotReadToBeCompared) {
  const Stored wanted = gathered(entries[0], content);
  const Tensor target{DType::f32, {300, 400}, upload(Bytes(wanted.bytes.size(), '\0'))};
  const Report report =
      load_into({{"dense", target}, {"tied", target}}, toy, options(Route::cached), false);
  expect_tensor(target, wanted);
  EXPECT_EQ(report.storage_bytes, wanted.bytes.size());
}

TEST_P(ToyFormat, KeepsTensorsInOtherFiles) {
  const Bytes other = random_bytes(random, 100);
  folder.write("more.data", other);
  const format::IndexEntry entry{{"t", DType::i16, {5, 4}}, 3, {2, 20}, 1};
  expect_model(load(folder.write("split", toy_file({entry}, "", "file more.data\n")), options()),
               {gathered(entry, other)});
  const fs::path escaping = folder.write("escaping", toy_file({entry}, "", "file ../more.data\n"));
  EXPECT_TRUE(fails([&] { load(escaping, options()); }, ErrorKind::format, "outside"));
}

TEST_P(ToyFormat, ABadIndexIsAnError) {
  const auto refuses = [&](const std::vector<format::IndexEntry>& bad, std::string_view text) {
    const fs::path path = folder.write("bad.toy", toy_file(bad, Bytes(16, 'x')));
    return fails([&] { load(path, options()); }, ErrorKind::format, text);
  };
  constexpr std::uint64_t at = toy_header_size;
  const TensorInfo info{"t", DType::f32, {2, 2}};
  EXPECT_TRUE(refuses({{info, at + 1, {8, 4}}}, "bad.toy: tensor 't' lies outside the file"));
  EXPECT_TRUE(refuses({{info, at, {12, 4}}}, "spans 20 bytes from offset 4096"));
  EXPECT_TRUE(refuses({{info, UINT64_MAX - 3, {8, 4}}}, "outside the file"));
  EXPECT_TRUE(refuses({{info, at, {UINT64_MAX - 3, 8}}}, "strides overflow"));
  EXPECT_TRUE(refuses({{info, at, {6, 4}}}, "no whole number of elements"));
  EXPECT_TRUE(refuses({{info, at, {8, 4}, 1}}, "is in file number 1"));
  EXPECT_TRUE(refuses({{info, at, {8, 4}}, {info, at, {4, 8}}}, "has two tensors named 't'"));
}

INSTANTIATE_TEST_SUITE_P(On, ToyFormat, testing::ValuesIn(every_hardware), hardware_name);

TEST(Formats, TheTableGivesTheExtensions) {
  EXPECT_EQ(format::format_extensions(), ".npy, .safetensors or .hrpack");
  EXPECT_TRUE(format::is_model_file_name("a.SafeTensors") &&
              format::is_model_file_name("a.hrpack"));
  EXPECT_FALSE(format::is_model_file_name("a.npy") || format::is_model_file_name("a.toy"));
  const format::ScopedFormat added(toy_format);
  EXPECT_TRUE(format::is_model_file_name("a.toy"));
}

}  // namespace
}  // namespace headrace::test
