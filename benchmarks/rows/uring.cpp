// The ceiling for scattered rows: random O_DIRECT reads by one io_uring, which go nowhere.
//
//   uring FILE BYTES DEPTH SECONDS   prints the reads in a second
//
// It uses the system calls directly, so that it builds where liburing has no header.
#include <fcntl.h>
#include <linux/io_uring.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <random>
#include <string>

int main(int /*count*/, char** arguments) {
  const int file = open(arguments[1], O_RDONLY | O_DIRECT);
  const auto size = static_cast<unsigned>(std::stoul(arguments[2]));
  const auto depth = static_cast<unsigned>(std::stoul(arguments[3]));
  io_uring_params params{};
  const auto ring = static_cast<int>(syscall(SYS_io_uring_setup, depth, &params));
  if (file < 0 || ring < 0) return std::perror("uring"), 1;
  const auto map = [](std::size_t bytes, int flags, int fd, off_t offset) {
    return static_cast<char*>(mmap(nullptr, bytes, PROT_READ | PROT_WRITE, flags, fd, offset));
  };
  char* queues = map(params.cq_off.cqes + params.cq_entries * sizeof(io_uring_cqe) +
                         params.sq_entries * sizeof(unsigned) + 64,
                     MAP_SHARED, ring, IORING_OFF_SQ_RING);
  auto* entries = reinterpret_cast<io_uring_sqe*>(
      map(params.sq_entries * sizeof(io_uring_sqe), MAP_SHARED, ring, IORING_OFF_SQES));
  char* buffers = map(std::size_t{depth} * size, MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
  const auto word = [&](unsigned offset) { return reinterpret_cast<unsigned*>(queues + offset); };
  const auto* events = reinterpret_cast<io_uring_cqe*>(queues + params.cq_off.cqes);
  const std::atomic_ref submitted(*word(params.sq_off.tail));
  const std::atomic_ref seen(*word(params.cq_off.head));
  const std::atomic_ref completed(*word(params.cq_off.tail));

  std::mt19937_64 random(std::random_device{}());
  const auto places = static_cast<std::uint64_t>(lseek(file, 0, SEEK_END)) / size;
  unsigned queued = 0;
  const auto queue = [&](std::uint64_t buffer) {
    const unsigned slot = submitted & (params.sq_entries - 1);
    io_uring_sqe& entry = entries[slot] = {};
    entry.opcode = IORING_OP_READ;
    entry.fd = file;
    entry.off = random() % places * size;
    entry.addr = reinterpret_cast<std::uint64_t>(buffers + buffer * size);
    entry.len = size;
    entry.user_data = buffer;
    word(params.sq_off.array)[slot] = slot;
    ++submitted;
    ++queued;
  };
  for (unsigned buffer = 0; buffer < depth; ++buffer) queue(buffer);
  const auto start = std::chrono::steady_clock::now();
  std::chrono::duration<double> seconds{};
  while (seconds.count() < std::stod(arguments[4])) {
    syscall(SYS_io_uring_enter, ring, queued, 1, IORING_ENTER_GETEVENTS, nullptr, 0);
    for (queued = 0; seen != completed; ++seen) {
      const io_uring_cqe& event = events[seen & (params.cq_entries - 1)];
      if (event.res != static_cast<int>(size)) return std::puts("a read failed"), 1;
      queue(event.user_data);
    }
    seconds = std::chrono::steady_clock::now() - start;
  }
  std::printf("%f\n", seen / seconds.count());
}
