// Rendezvous, and ranks that are processes and end in every way that a process can.
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sched.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstdio>
#include <fstream>
#include <random>
#include <thread>

#include "anynpu/plugin_support.h"
#include "tests/cpu_transport/ranks.h"

namespace anynpu::cpu::test {
namespace {

using Values = std::vector<int32_t>;
using testing::ElementsAre;
constexpr size_t kLong = 700'000;

// A forked process that does not outlive this one. Its failed expectations fail the parent's.
class Child {
 public:
  explicit Child(const std::function<void()>& body) : pid_((std::fflush(stdout), fork())) {
    if (pid_ != 0) return;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    body();
    std::fflush(stdout);
    _exit(testing::Test::HasFailure() ? 1 : 0);
  }
  Child(Child&& other) noexcept : pid_(std::exchange(other.pid_, 0)), killed_(other.killed_) {}
  ~Child() {
    int status = 0;
    if (pid_ != 0) waitpid(pid_, &status, 0);
    EXPECT_TRUE(killed_ || status == 0) << "a child ended with status " << status;
  }
  // It stays a zombie until this object goes.
  void kill() { killed_ = ::kill(pid_, SIGKILL) == 0; }
  void stop() const {
    ::kill(pid_, SIGSTOP);
    waitpid(pid_, nullptr, WUNTRACED);
  }

 private:
  pid_t pid_;
  bool killed_ = false;
};

std::vector<Child> fork_ranks(int size, const std::function<void(int)>& body) {
  std::vector<Child> children;
  children.reserve(size);
  for (int rank = 0; rank < size; ++rank) children.emplace_back([&] { body(rank); });
  return children;
}

// Sums `count` values and passes as many around the ring. Checks whatever succeeds.
Result work(Rank& self, size_t count, int round = 0) {
  Values values(count, self.rank + round);
  Result result = self.all_reduce(values);
  if (result.status != ANYNPU_OK) return result;
  EXPECT_TRUE(values == Values(count, (self.size * (self.size - 1) / 2) + (self.size * round)));

  const int previous = (self.rank + self.size - 1) % self.size;
  Values sent(count, self.rank - round);
  Posted& send = self.isend((self.rank + 1) % self.size, sent);
  result = self.wait(self.irecv(previous, values));
  Result sending = self.wait(send);
  if (result.status != ANYNPU_OK) return result;
  EXPECT_TRUE(values == Values(count, previous - round));
  return sending;
}

std::vector<int32_t> islands_of(FileStore& store, int rank) {
  const anynpu_comm_config config = store.config(rank);
  std::vector<int32_t> islands(config.size, -1);
  EXPECT_TRUE(succeeds(result_of(comm_table().partition(&config, islands.data()))));
  return islands;
}

TEST(Rendezvous, ThreadsOfOneProcessMeet) {
  FileStore store(3);
  on_threads(3, [&](int rank) {
    EXPECT_THAT(islands_of(store, rank), ElementsAre(0, 0, 0));
    Rank self = store.join(rank);
    EXPECT_TRUE(succeeds(work(self, kLong)));
  });
}

TEST(Rendezvous, AThreadThatLeavesDoesNotMakeOthersLookDead) {
  FileStore store(3);
  on_threads(3, [&](int rank) {
    Rank self = store.join(rank);
    if (rank == 0) {
      self.destroy();
      return store.set("left");
    }
    store.get("left");
    EXPECT_TRUE(succeeds(result_of(comm_table().async_error(self.comm))));
    store.set("checked " + std::to_string(rank));
    store.get("checked " + std::to_string(3 - rank));
  });
}

TEST(Rendezvous, HostIdSeparatesIslands) {
  thread_local const char* host_id = nullptr;
  const anynpu_host host{.option = [](const anynpu_host*, const char*) { return host_id; }};
  support::host = &host;
  FileStore store(5);
  on_threads(5, [&](int rank) {
    host_id = std::array<const char*, 5>{"a", "a b", nullptr, "a b", "a"}.at(rank);
    EXPECT_THAT(islands_of(store, rank), ElementsAre(0, 1, 2, 1, 0));
  });
  support::host = nullptr;
}

TEST(Rendezvous, NamesTheRanksThatNeverCome) {
  FileStore store(3);
  const anynpu_comm_config config = store.config(0, 20);
  anynpu_comm* comm = nullptr;
  EXPECT_TRUE(fails(result_of(comm_table().create(&config, &comm)), ANYNPU_TIMEOUT,
                    {"ranks 11, 12 to join"}));
  const anynpu_comm_config late = store.config(1);
  EXPECT_TRUE(fails(result_of(comm_table().create(&late, &comm)), ANYNPU_PEER_FAILED, {"rank 10"}));
}

TEST(Processes, TwoJobsRunSideBySideOnOneCore) {
  std::array<FileStore, 2> stores{FileStore(4), FileStore(4)};
  const int cpu = sched_getcpu();
  fork_ranks(8, [&](int index) {
    cpu_set_t one{};
    CPU_SET(cpu, &one);
    ASSERT_EQ(sched_setaffinity(0, sizeof(one), &one), 0);
    Rank self = stores.at(index / 4).join(index % 4);
    for (int round = 0; round < 30; ++round) {
      ASSERT_TRUE(succeeds(work(self, round % 10 == 0 ? kLong : 5, round + (index / 4))));
    }
  });
}

// From now on this process's system calls pass through the filter.
void filter_system_calls(std::vector<sock_filter> filter) {
  const sock_fprog program{static_cast<uint16_t>(filter.size()), filter.data()};
  ASSERT_EQ(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
  ASSERT_EQ(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program), 0);
}

TEST(Processes, WorkWhereOneMayNotReadTheOthers) {
  FileStore store(2);
  fork_ranks(2, [&](int rank) {
    if (rank == 1) {
      filter_system_calls({
          BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
          BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_process_vm_readv, 0, 1),
          BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
          BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
      });
    }
    Rank self = store.join(rank);
    EXPECT_TRUE(succeeds(work(self, kLong)));
  });
}

TEST(Processes, ADeathIsNoticedWhereLocksCannotBeQueried) {
  FileStore store(2);
  std::vector<Child> children = fork_ranks(2, [&](int rank) {
    filter_system_calls({
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_fcntl, 0, 4),
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, args[1])),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, F_OFD_GETLK, 1, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, F_GETLK, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EINVAL),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    });
    Rank self = store.join(rank);
    if (rank == 1) store.get("never");
    EXPECT_TRUE(succeeds(result_of(comm_table().async_error(self.comm))));
    store.set("both live");
    EXPECT_TRUE(fails(self.barrier(), ANYNPU_PEER_FAILED, {"rank 11 has exited or was killed"}));
  });
  store.get("both live");
  children[1].kill();
}

TEST(Processes, AnotherUserOrNetworkIsAnotherIsland) {
  if (geteuid() != 0) GTEST_SKIP() << "needs root";
  FileStore store(4);
  fork_ranks(4, [&](int rank) {
    ASSERT_TRUE(rank != 1 || setuid(65534) == 0);
    // Containers often forbid this even to root.
    if (rank == 2) store.set("island", unshare(CLONE_NEWNET) == 0 ? "2" : "0");
    EXPECT_THAT(islands_of(store, rank), ElementsAre(0, 1, std::stoi(store.get("island")), 0));
  });
}

TEST(Processes, AnotherUserCannotJoin) {
  if (geteuid() != 0) GTEST_SKIP() << "needs root";
  FileStore store(2);
  const std::vector<Child> children = fork_ranks(3, [&](int index) {
    if (index == 2) {
      ASSERT_EQ(setuid(65534), 0);
      const anynpu_comm_config config = store.config(1);
      anynpu_comm* comm = nullptr;
      EXPECT_TRUE(fails(result_of(comm_table().create(&config, &comm)), ANYNPU_PEER_FAILED,
                        {"another user"}));
      return store.set("refused");
    }
    if (index == 1) store.get("refused");
    EXPECT_TRUE(succeeds(store.join(index).barrier()));
  });
}

TEST(Processes, AZombieWithALivingChildIsNamed) {
  FileStore store(4);
  std::vector<Child> children = fork_ranks(4, [&](int rank) {
    Rank self = store.join(rank);
    Values values(1);
    if (rank == 3) {
      if (fork() != 0) store.set("forked");
      store.get("over");
      _exit(0);
    }
    if (rank == 0) store.get("over");  // late, which must not hide the dead one
    const Result result = rank == 2 ? self.wait(self.irecv(3, values)) : self.barrier();
    EXPECT_TRUE(fails(result, ANYNPU_PEER_FAILED, {"rank 13 has exited or was killed"}));
    store.set("raised " + std::to_string(rank));
  });
  store.get("forked");
  children[3].kill();
  store.get("raised 1");
  store.get("raised 2");
  store.set("over");
  store.get("raised 0");
}

TEST(Processes, DataOutlivesASenderThatExits) {
  FileStore store(2);
  Child sender([&] {
    Rank self = store.join(1);
    Values values{42};
    EXPECT_TRUE(succeeds(self.wait(self.isend(0, values))));
    _exit(HasFailure() ? 1 : 0);
  });
  Rank self = store.join(0);
  {
    const Child reaped(std::move(sender));
  }
  Values values{0};
  EXPECT_TRUE(succeeds(self.wait(self.irecv(1, values))));
  EXPECT_EQ(values[0], 42);
  EXPECT_TRUE(fails(self.wait(self.irecv(1, values)), ANYNPU_PEER_FAILED, {"rank 11 has exited"}));
}

TEST(Processes, OnlyAnUnsuccessfulExitIsAnErrorByItself) {
  for (const int code : {0, 1}) {
    FileStore store(2);
    std::fflush(stdout);
    const pid_t child = fork();
    Rank self = store.join(child == 0 ? 1 : 0);
    if (child == 0) std::exit(code);
    waitpid(child, nullptr, 0);
    EXPECT_EQ(comm_table().async_error(self.comm), code == 0 ? ANYNPU_OK : ANYNPU_PEER_FAILED);
    EXPECT_TRUE(fails(self.barrier(), ANYNPU_PEER_FAILED, {"rank 11"}));
  }
}

TEST(Processes, AStoppedRankIsNamedAndWaitingForItUsesNoCpu) {
  FileStore store(2);
  Child stopped([&] {
    const Rank self = store.join(1);
    store.get("never");
  });
  Rank self = store.join(0);
  stopped.stop();
  Values values(1);
  self.irecv(1, values);
  self.call.timeout_ms = 500;
  const std::clock_t before = std::clock();
  EXPECT_TRUE(fails(self.barrier(), ANYNPU_TIMEOUT, {"waiting for rank 11"}));
  EXPECT_LT(std::clock() - before, CLOCKS_PER_SEC / 20);
  stopped.kill();
}

TEST(Processes, ForkedChildrenDoNoHarm) {
  FileStore store(2);
  fork_ranks(2, [&](int rank) {
    Rank self = store.join(rank);
    ASSERT_TRUE(succeeds(work(self, 1)));
    {
      const Child worker([&] {
        EXPECT_TRUE(fails(self.barrier(), ANYNPU_ABORTED, {"forked child"}));
        comm_table().abort(self.comm, "exiting");
        self.destroy();
      });
    }
    // Long enough for the peer to look whether this rank lives.
    if (rank == 1) std::this_thread::sleep_for(std::chrono::milliseconds(250));
    EXPECT_TRUE(succeeds(work(self, kLong)));
  });
}

TEST(Processes, NothingIsLeftBehind) {
  const auto holdings = [] {
    const auto entries = [](const char* folder) {
      return std::distance(std::filesystem::directory_iterator(folder), {});
    };
    std::string maps;
    std::getline(std::ifstream("/proc/self/maps"), maps, '\0');
    return std::tuple(entries("/proc/self/fd"), entries("/proc/self/task"),
                      maps.find("memfd:anynpu") != std::string::npos);
  };
  FileStore store(2);
  fork_ranks(2, [&](int rank) {
    const auto before = holdings();
    islands_of(store, rank);
    Rank self = store.join(rank);
    EXPECT_TRUE(succeeds(work(self, kLong)));
    EXPECT_TRUE(std::get<2>(holdings()));
    self.destroy();
    // A joined thread stays listed for a moment.
    for (int i = 0; i < 5000 && holdings() != before; ++i) usleep(1000);
    EXPECT_EQ(holdings(), before);
  });
}

// For a longer soak: --gtest_filter='*RandomMoment' --gtest_repeat=10 --gtest_shuffle
TEST(Processes, ARankIsKilledAtARandomMoment) {
  const int seed = GTEST_FLAG_GET(shuffle) ? testing::UnitTest::GetInstance()->random_seed() : 0;
  std::mt19937 random(seed);
  for (int trial = 0; trial < 20 && !HasFailure(); ++trial) {
    FileStore store(4);
    const int victim = static_cast<int>(random() % 4);
    std::vector<Child> children = fork_ranks(4, [&](int rank) {
      Rank self = store.join(rank);
      if (rank == victim) store.set("joined");
      Result result;
      for (int round = 0; result.status == ANYNPU_OK && !HasFailure(); ++round) {
        result = work(self, random() % (round % 3 == 0 ? kLong : 100), round);
      }
      EXPECT_TRUE(fails(result, ANYNPU_PEER_FAILED, {"rank 1" + std::to_string(victim)}));
    });
    store.get("joined");
    std::this_thread::sleep_for(std::chrono::microseconds(random() % 20'000));
    children[victim].kill();
  }
}

}  // namespace
}  // namespace anynpu::cpu::test
