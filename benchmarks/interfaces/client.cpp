// Times each feature through the C++ interface, and prints its name and its seconds on a line.
//
//   client DEVICE MODEL PACKED_MODEL ROWS EMPTY_FOLDER
#include <algorithm>
#include <chrono>
#include <headrace/headrace.hpp>
#include <iostream>
#include <random>

namespace {

using namespace headrace;
namespace fs = std::filesystem;

// The first call starts threads and pins memory, so the second is timed.
void report(const char* name, auto call) {
  call();
  const auto start = std::chrono::steady_clock::now();
  [[maybe_unused]] const auto result = call();
  const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;
  std::cout << name << ' ' << seconds.count() << '\n';
}

void time_models(const LoadOptions& on_device, const fs::path& plain, const fs::path& packed,
                 const fs::path& folder) {
  report("load", [&] { return load(plain, on_device); });
  report("packed load", [&] { return load(packed, on_device); });
  const auto tensors = load(plain, on_device).tensors;
  std::uint64_t number = 0;
  const auto new_file = [&] { return folder / (std::to_string(++number) + ".safetensors"); };
  report("save", [&] { return save(tensors, new_file()); });
  report("packed save", [&] { return save(tensors, new_file(), {.codec = Codec::ans}); });
  Checkpoints run(folder / "run");
  report("checkpoint", [&] { return run.save(++number, tensors).result(); });
  report("restore", [&] { return run.restore(tensors); });
}

void time_rows(const LoadOptions& on_device, const fs::path& rows) {
  const Table table(rows, std::nullopt, {.load = on_device});
  const std::uint64_t count = table.info().shape[0];
  std::vector<std::uint64_t> numbers(count / 8);
  std::mt19937_64 random(std::random_device{}());
  std::ranges::generate(numbers, [&] { return random() % count; });
  const auto bytes = std::as_writable_bytes(std::span(numbers));
  const Tensor index{DType::i64, {numbers.size()}, {bytes.data(), bytes.size()}};
  report("gather", [&] { return table.gather(index); });

  const Tensor all = table.allocate({count});
  const File file(rows);
  report("read", [&] { return file.read(all.memory, file.size() - all.memory.size).result(); });
  report("shuffled epoch", [&] {
    Dataset data(rows, 1000, {.device = on_device.device, .shuffle = true});
    std::uint64_t batches = 0;
    while (!data.next().empty()) ++batches;
    return batches;
  });
}

}  // namespace

int main(int count, char** words) try {
  const std::vector<std::string> arguments(words, words + count);
  const LoadOptions on_device{.device = DeviceId::parse(arguments.at(1))};
  time_models(on_device, arguments.at(2), arguments.at(3), arguments.at(5));
  time_rows(on_device, arguments.at(4));
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
