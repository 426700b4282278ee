// Real restrictions, each put on a child process of the test.
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sched.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>

#include <array>

#include "test_model.hpp"
#include "util/arithmetic.hpp"

namespace headrace::test {
namespace {

using testing::Contains;

// As a container's seccomp profile does.
void refuse_system_call(std::uint32_t number, std::uint32_t code) {
  std::array<sock_filter, 4> filter{{
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, number, 0, 1),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | code),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
  }};
  const sock_fprog program{filter.size(), filter.data()};
  ASSERT_EQ(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
  ASSERT_EQ(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program), 0);
}

class RestrictedNode : public testing::Test {
 protected:
  static constexpr uid_t nobody = 65534;

  void SetUp() override {
    if (!evict(path)) GTEST_SKIP() << "this file system cannot drop its cache";
  }

  static void in_child(const std::function<void()>& body) {
    std::fflush(stdout);
    const pid_t child = fork();
    if (child == 0) {
      EXPECT_NO_THROW(body());
      std::fflush(stdout);
      _exit(HasFailure() ? 1 : 0);
    }
    int status = -1;
    waitpid(child, &status, 0);
    EXPECT_EQ(status, 0);
  }

  Report checked_load() const {
    const Engine engine({.page_cache = PageCacheMode::bypass});
    const Loaded loaded = load(path, {.device = DeviceId(), .engine = engine});
    for (const Stored& tensor : model) {
      const Region& memory = loaded.tensors.at(tensor.info.name).memory;
      EXPECT_TRUE(
          same_values({reinterpret_cast<const char*>(memory.data), memory.size}, tensor.bytes));
    }
    return loaded.report;
  }

  const Folder folder;
  const TestModel model = even_model(8, 4 * MiB);
  const fs::path path = folder.write("model", serialise(model));
};

TEST_F(RestrictedNode, WithoutIoUringThreadsReadPastTheCache) {
  for (const std::uint32_t call :
       std::array<std::uint32_t, 2>{SYS_io_uring_setup, SYS_io_uring_enter}) {
    in_child([&] {
      refuse_system_call(call, EPERM);
      Report report = checked_load();
      EXPECT_EQ(report.routes[Route::staged], report.bytes);
      EXPECT_THAT(codes(report.fallbacks), Contains("io_uring_refused"));
    });
  }
}

TEST_F(RestrictedNode, ALowMemlockLimitIsNamed) {
  in_child([&] {
    const rlimit low{4096, 4096};
    ASSERT_EQ(setrlimit(RLIMIT_MEMLOCK, &low), 0);
    refuse_system_call(SYS_io_uring_setup, ENOMEM);  // as kernels that count rings against it do
    EXPECT_THAT(codes(checked_load().fallbacks), Contains("memlock_low"));
  });
}

TEST_F(RestrictedNode, ThreadsKeepWithinTheAffinityMask) {
  if (sysconf(_SC_NPROCESSORS_ONLN) < 2) GTEST_SKIP() << "needs two cores";
  in_child([&] {
    cpu_set_t one{};
    CPU_SET(sched_getcpu(), &one);
    ASSERT_EQ(sched_setaffinity(0, sizeof one, &one), 0);
    const Report report = checked_load();
    EXPECT_EQ(report.threads, 1U);
    EXPECT_THAT(codes(report.fallbacks), Contains("cpu_limited"));
  });
}

TEST_F(RestrictedNode, AnotherUsersReadOnlyFileIsRoutedByWhatIsReallyCached) {
  if (geteuid() != 0) GTEST_SKIP() << "needs root, to become another user";
  fs::permissions(folder.path(), fs::perms(0755));
  fs::permissions(path, fs::perms(0444));
  const auto expect_route = [&](Route route) {
    in_child([&] {
      ASSERT_EQ(setuid(nobody), 0);
      Report report = checked_load();
      EXPECT_EQ(report.routes[route], report.bytes);
      EXPECT_THAT(codes(report.fallbacks), Contains("residency_probed"));
    });
  };
  expect_route(Route::staged);
  EXPECT_LT(cached_bytes(path), MiB);
  folder.write("model", serialise(model));
  expect_route(Route::cached);
}

}  // namespace
}  // namespace headrace::test
