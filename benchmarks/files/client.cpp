// Times one libcufile, NVIDIA's or the drop-in, on the cases that come on standard input, one a
// line, and answers each with its GB/s. With no library it times raw io_uring.
//
//   client LIBRARY        read|write O_DIRECT(0|1) PATH SIZE THREADS SECONDS
//   client                PATH COUNT OFFSET...
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <liburing.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <filesystem>
#include <iomanip>
#include <iostream>
#include <latch>
#include <thread>
#include <vector>

#include "storage/cufile/abi.hpp"
#include "util/handles.hpp"

namespace {

using namespace headrace;
using Clock = std::chrono::steady_clock;

void expect(bool holds, const char* what) {
  if (holds) return;
  std::cerr << "the client failed to " << what << '\n';
  std::_Exit(1);
}

double seconds_since(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

struct Case {
  std::string verb;
  bool is_direct = false;
  std::string path;
  std::size_t size = 0;
  unsigned threads = 0;
  double seconds = 0;
};

// The ends of a block on the GPU against the file's.
void check_block(const Case& one, const char* memory, std::size_t offset) {
  const Descriptor file(open(one.path.c_str(), O_RDONLY | O_DIRECT));
  alignas(4096) std::array<std::array<char, 4096>, 2> both{};
  for (const std::size_t at : {std::size_t{0}, one.size - 4096}) {
    cudaMemcpy(both[0].data(), memory + at, 4096, cudaMemcpyDeviceToHost);
    const ssize_t count = pread(file.get(), both[1].data(), 4096, static_cast<off_t>(offset + at));
    expect(count == 4096 && both[0] == both[1], "move the right bytes");
  }
}

// Each thread goes through its own share of the file, and makes at least one call.
double measure(const storage::cufile::Calls& calls, const Case& one) {
  const Descriptor file(open(one.path.c_str(), O_RDWR | (one.is_direct ? O_DIRECT : 0)));
  storage::cufile::Description description;
  description.handle.fd = file.get();
  void* handle = nullptr;
  expect(calls.cuFileHandleRegister(&handle, &description).code == 0, "register the file");
  void* allocated = nullptr;
  expect(cudaMalloc(&allocated, one.size * one.threads) == cudaSuccess, "allocate");
  char* memory = static_cast<char*>(allocated);
  cudaMemset(memory, static_cast<int>(Clock::now().time_since_epoch().count() % 255) + 1,
             one.size * one.threads);
  cudaDeviceSynchronize();

  const std::size_t blocks = std::filesystem::file_size(one.path) / one.size;
  const auto call = one.verb == "read" ? calls.cuFileRead : calls.cuFileWrite;
  std::atomic<std::size_t> moved = 0;
  std::size_t last_offset = 0;
  std::latch ready(one.threads + 1);
  std::vector<std::jthread> threads(one.threads);
  for (unsigned i = 0; i < one.threads; ++i) {
    threads[i] = std::jthread([&, i] {
      cudaSetDevice(0);
      ready.arrive_and_wait();
      const auto start = Clock::now();
      std::size_t made = 0;
      do {
        const std::size_t offset = (blocks * i / one.threads + made++) % blocks * one.size;
        const ssize_t count =
            call(handle, memory + i * one.size, one.size, static_cast<off_t>(offset), 0);
        expect(std::cmp_equal(count, one.size), "move a whole block");
        if (i == 0) last_offset = offset;
      } while (seconds_since(start) < one.seconds);
      moved += made * one.size;
    });
  }
  ready.arrive_and_wait();
  const auto start = Clock::now();
  threads.clear();
  const double seconds = seconds_since(start);
  check_block(one, memory, last_offset);
  calls.cuFileHandleDeregister(handle);
  cudaFree(allocated);
  return static_cast<double>(moved) / seconds / 1e9;
}

double measure_uring(const std::string& path, const std::vector<std::uint64_t>& offsets) {
  constexpr unsigned depth = 128;
  constexpr std::size_t block = 4096;
  const Descriptor file(open(path.c_str(), O_RDONLY | O_DIRECT));
  const Mapping memory(offsets.size() * block, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE);
  io_uring ring{};
  expect(io_uring_queue_init(depth, &ring, 0) == 0, "start io_uring");
  const auto start = Clock::now();
  for (std::size_t sent = 0, ended = 0; ended < offsets.size();) {
    for (; sent < offsets.size() && sent - ended < depth; ++sent) {
      io_uring_prep_read(io_uring_get_sqe(&ring), file.get(), &memory.bytes()[sent * block], block,
                         offsets[sent]);
    }
    io_uring_submit_and_wait(&ring, 1);
    for (io_uring_cqe* event = nullptr; io_uring_peek_cqe(&ring, &event) == 0; ++ended) {
      expect(std::cmp_equal(event->res, block), "read a block");
      io_uring_cqe_seen(&ring, event);
    }
  }
  const double seconds = seconds_since(start);
  io_uring_queue_exit(&ring);
  return static_cast<double>(offsets.size() * block) / seconds / 1e9;
}

void serve_uring() {
  std::string path;
  for (std::size_t count = 0; std::cin >> std::quoted(path) >> count;) {
    std::vector<std::uint64_t> offsets(count);
    for (std::uint64_t& offset : offsets) std::cin >> offset;
    std::cout << measure_uring(path, offsets) << '\n' << std::flush;
  }
}

void serve(const char* path) {
  void* library = dlopen(path, RTLD_NOW);
  expect(library != nullptr && cudaSetDevice(0) == cudaSuccess, "load the library and start CUDA");
  const storage::cufile::Calls calls([&](const char* name) { return dlsym(library, name); });
  expect(calls.cuFileDriverOpen().code == 0, "open the driver");
  for (Case one; std::cin >> one.verb >> one.is_direct >> std::quoted(one.path) >> one.size >>
                 one.threads >> one.seconds;) {
    std::cout << measure(calls, one) << '\n' << std::flush;
  }
}

}  // namespace

// NOLINTNEXTLINE(bugprone-exception-escape): a failure ends it either way
int main(int argc, char** argv) { argc > 1 ? serve(argv[1]) : serve_uring(); }
