#include <algorithm>
#include <latch>
#include <numeric>
#include <random>
#include <thread>

#include "tests/cpu_transport/ranks.h"

namespace anynpu::cpu::test {
namespace {

using Values = std::vector<int32_t>;
constexpr size_t kLong = 700'000;  // several times a ring

Values counting(size_t count, int32_t first) {
  Values values(count);
  std::iota(values.begin(), values.end(), first);
  return values;
}

void wait_without_helping(const Posted& posted) {
  while (!posted.done) std::this_thread::sleep_for(std::chrono::milliseconds(1));
}

TEST(Messages, RandomTrafficMatchesByTagAndOrder) {
  struct Planned {
    int from, to, tag;
    size_t count;
  };
  constexpr int kRanks = 3;
  std::mt19937 random(1);
  std::vector<Planned> plan(1000);
  for (auto& [from, to, tag, count] : plan) {
    from = random() % kRanks, to = random() % kRanks, tag = static_cast<int>(random() % 5) - 1;
    count = random() % (random() % 40 == 0 ? kLong : random() % 4 == 0 ? 20'000 : 20);
  }
  run_ranks(kRanks, [&](Rank& self) {
    // Each rank posts its tags in another order; within a tag, the plan's order holds.
    std::vector<int> order = counting(plan.size(), 0);
    std::ranges::stable_sort(order, {}, [&](int i) { return (plan[i].tag + 1 + self.rank) % 5; });
    std::vector<Values> sent(plan.size());
    std::vector<Values> received(plan.size());
    std::vector<Posted*> posted;
    for (const int i : order) {
      const auto& [from, to, tag, count] = plan[i];
      if (to == self.rank) posted.push_back(&self.irecv(from, received[i] = Values(count), tag));
      if (from == self.rank) posted.push_back(&self.isend(to, sent[i] = counting(count, i), tag));
    }
    for (; !posted.empty(); posted.pop_back()) EXPECT_TRUE(succeeds(self.wait(*posted.back())));
    for (const int i : order) {
      EXPECT_TRUE(plan[i].to != self.rank || received[i] == counting(plan[i].count, i)) << i;
    }
  });
}

TEST(Messages, BothSendFirstAndNobodyHelps) {
  run_ranks(2, [](Rank& self) {
    Values mine = counting(16 << 20, self.rank);
    Values theirs(mine.size());
    const Posted& send = self.isend(1 - self.rank, mine);
    ASSERT_TRUE(succeeds(self.barrier()));
    wait_without_helping(self.irecv(1 - self.rank, theirs));
    wait_without_helping(send);
    EXPECT_TRUE(succeeds(send.result));
    EXPECT_TRUE(theirs == counting(mine.size(), 1 - self.rank));
  });
}

TEST(Messages, SeveralThreadsShareOneRank) {
  run_ranks(2, [](Rank& self) {
    on_threads(3, [&](int tag) {
      Rank view(self.comm, self.rank, self.size);
      for (int round = 0; round < 100; ++round) {
        Values mine = counting(round % 10 == 0 ? 100'000 : 3, round + tag);
        Values theirs(mine.size());
        Posted& send = view.isend(1 - self.rank, mine, tag);
        EXPECT_TRUE(succeeds(view.wait(view.irecv(1 - self.rank, theirs, tag))));
        EXPECT_TRUE(succeeds(view.wait(send)));
        EXPECT_TRUE(theirs == mine);
      }
      view.comm = nullptr;
    });
  });
}

TEST(Messages, AnySourceOutlivesSendersThatHaveFinished) {
  std::latch first_is_gone(1);
  run_ranks(3, [&](Rank& self) {
    if (self.rank != 1) first_is_gone.wait();
    if (self.rank > 0) {
      Values values = counting(self.rank == 1 ? 2 : kLong, self.rank);
      EXPECT_TRUE(succeeds(self.wait(self.isend(0, values))));
      self.destroy();
      if (self.rank == 1) first_is_gone.count_down();
      return;
    }
    Values values(kLong);
    int peers = 0;
    for (int i = 0; i < 2; ++i) {
      Posted& receive = self.irecv(ANYNPU_ANY_SOURCE, values);
      EXPECT_TRUE(succeeds(self.wait(receive)));
      EXPECT_EQ(values[1], receive.peer + 1);
      peers += receive.peer;
    }
    EXPECT_EQ(peers, 3);
    EXPECT_TRUE(fails(self.wait(self.irecv(ANYNPU_ANY_SOURCE, values)), ANYNPU_PEER_FAILED,
                      {"has left the group"}));
  });
}

TEST(Messages, AnySourceStarvesNoSender) {
  run_ranks(3, [](Rank& self) {
    Values values(1);
    for (int i = 0; i < 10 && self.rank > 0; ++i) self.isend(0, values);
    ASSERT_TRUE(succeeds(self.barrier()));
    if (self.rank > 0) return;
    const int first = self.irecv(ANYNPU_ANY_SOURCE, values).peer;
    EXPECT_EQ(self.irecv(ANYNPU_ANY_SOURCE, values).peer, 3 - first);
  });
}

TEST(Messages, ARefusedClaimLeavesTheMessageQueued) {
  run_ranks(1, [](Rank& self) {
    Values sent{7};
    Values got{0};
    const Message receive{0, ANYNPU_ANY_SOURCE, 0, ANYNPU_INT32, span_of(got)};
    const auto refuse = [](void*) { return 0; };
    Posted& early = self.post(receive, refuse);
    self.isend(0, sent);
    EXPECT_TRUE(fails(self.wait(early), ANYNPU_ABORTED, {}));
    EXPECT_TRUE(fails(self.wait(self.post(receive, refuse)), ANYNPU_ABORTED, {}));
    EXPECT_EQ(got[0], 0);
    EXPECT_TRUE(succeeds(self.wait(self.post(receive, [](void*) { return 1; }))));
    EXPECT_EQ(got[0], 7);

    self.call.timeout_ms = 1;
    EXPECT_TRUE(fails(self.wait(self.post(receive, refuse)), ANYNPU_TIMEOUT, {"any rank"}));
    EXPECT_TRUE(succeeds(self.barrier()));
  });
}

TEST(Messages, AReceiveThatDoesNotFitFailsBothRanks) {
  for (const size_t count : {size_t{4}, kLong}) {
    for (const bool too_small : {false, true}) {
      run_ranks(2, [&](Rank& self) {
        const std::vector<std::string> phrases{"rank 0 sent int32[" + std::to_string(count) + "]",
                                               too_small ? "too small" : "receive float32"};
        Values values(count, self.rank);
        if (self.rank == 0) {
          const Result sent = self.wait(self.isend(1, values));
          EXPECT_TRUE(fails(count == kLong ? sent : self.barrier(), ANYNPU_MISMATCH, phrases));
          return;
        }
        const Span span{values.data(), too_small ? count - 1 : count};
        Posted& receive = self.post({0, 0, 0, too_small ? ANYNPU_INT32 : ANYNPU_FLOAT32, span});
        EXPECT_TRUE(fails(self.wait(receive), ANYNPU_MISMATCH, phrases));
        EXPECT_TRUE(values == Values(count, 1));
      });
    }
  }
}

TEST(Messages, TransfersMatchEachOtherOnly) {
  run_ranks(3, [](Rank& self) {
    const int next = (self.rank + 1) % 3;
    const int previous = (self.rank + 2) % 3;
    Values posted{-5};
    self.isend(next, posted);
    Values first = counting(kLong, self.rank);
    Values second{self.rank};
    Values got_first(kLong);
    Values got_second(1);
    EXPECT_TRUE(succeeds(self.transfer({{1, next, 0, ANYNPU_INT32, span_of(first)},
                                        {1, next, 0, ANYNPU_INT32, span_of(second)},
                                        {1, self.rank, 0, ANYNPU_INT32, {}},
                                        {0, self.rank, 0, ANYNPU_INT32, {}},
                                        {0, previous, 0, ANYNPU_INT32, span_of(got_first)},
                                        {0, previous, 0, ANYNPU_INT32, span_of(got_second)}})));
    EXPECT_TRUE(got_first == counting(kLong, previous));
    EXPECT_EQ(got_second[0], previous);
    EXPECT_TRUE(succeeds(self.wait(self.irecv(previous, got_second))));
    EXPECT_EQ(got_second[0], -5);
    EXPECT_TRUE(fails(self.wait(self.isend(3, posted)), ANYNPU_INVALID_ARGUMENT, {"peer is 3"}));
  });
}

TEST(Messages, ACompletionMayDestroyTheCommunicator) {
  run_ranks(2, [](Rank& self) {
    Values values{1};
    if (self.rank == 1) {
      ASSERT_TRUE(succeeds(self.barrier()));
      std::this_thread::sleep_for(std::chrono::milliseconds(20));
      self.isend(0, values, 1);
      EXPECT_TRUE(fails(self.wait(self.irecv(0, values)), ANYNPU_PEER_FAILED, {"rank 0 has left"}));
      return;
    }
    struct State {
      Rank& rank;
      std::latch idle{1};
      std::atomic<bool> destroyed = false;
    } state{self};
    const anynpu_completion completion{&state, [](void* user, anynpu_status, const char*, int32_t) {
                                         auto& shared = *static_cast<State*>(user);
                                         shared.idle.wait();
                                         shared.rank.destroy();
                                         shared.destroyed = true;
                                       }};
    const Message receive{0, 1, 1, ANYNPU_INT32, span_of(values)};
    ASSERT_EQ(comm_table().post(self.comm, &receive, &completion, kPatienceMs), ANYNPU_OK);
    EXPECT_TRUE(succeeds(self.barrier()));
    state.idle.count_down();
    while (!state.destroyed) std::this_thread::sleep_for(std::chrono::milliseconds(1));
  });
}

// Runs `wait` on rank 0 once for each way of waiting, while rank 1 does `other` and stays.
void for_each_wait(const std::function<void(Rank&)>& prepare,
                   const std::function<void(Rank&)>& other, anynpu_status status,
                   const std::string& phrase, int ways = 4) {
  for (int way = 0; way < ways; ++way) {
    std::latch over(1);
    run_ranks(2, [&](Rank& self) {
      if (self.rank == 1) return other(self), over.wait();
      prepare(self);
      Values values(kLong);
      const Result result = way == 0   ? self.all_reduce(values)
                            : way == 1 ? self.transfer({{0, 1, 0, ANYNPU_INT32, span_of(values)}})
                            : way == 2 ? self.wait(self.irecv(1, values))
                                       : self.wait(self.isend(1, values));
      EXPECT_TRUE(fails(result, status, {phrase})) << way;
      EXPECT_TRUE(fails(result_of(comm_table().async_error(self.comm)), status, {phrase}));
      over.count_down();
    });
  }
}

void nothing(Rank& /*self*/) {}

TEST(Waits, EndAtTheDeadline) {
  for_each_wait([](Rank& self) { self.call.timeout_ms = 20; }, nothing, ANYNPU_TIMEOUT,
                "timed out after 20 ms waiting for rank 1");
}

TEST(Waits, EndOnAnInterrupt) {
  for_each_wait([](Rank& self) { self.call.interrupted = [](void*) { return 1; }; }, nothing,
                ANYNPU_INTERRUPTED, "rank 0 was interrupted", 2);
}

TEST(Waits, EndWhenThePeerLeavesOrAborts) {
  for_each_wait(nothing, &Rank::destroy, ANYNPU_PEER_FAILED, "rank 1 has left the group");
  for_each_wait(
      nothing, [](Rank& self) { comm_table().abort(self.comm, "bored"); }, ANYNPU_PEER_FAILED,
      "rank 1 aborted the group: bored");
}

TEST(Waits, EndWhenAnotherThreadAborts) {
  std::jthread aborter;
  const auto abort_soon = [&](Rank& self) {
    aborter = std::jthread([comm = self.comm] {
      std::this_thread::sleep_for(std::chrono::milliseconds(5));
      comm_table().abort(comm, "enough");
    });
  };
  run_ranks(1, [&](Rank& self) {
    Values values(1);
    abort_soon(self);
    EXPECT_TRUE(fails(self.wait(self.irecv(0, values)), ANYNPU_ABORTED, {"enough"}));
    aborter.join();
  });
  std::latch over(1);
  run_ranks(2, [&](Rank& self) {
    if (self.rank == 1) return over.wait();
    abort_soon(self);
    EXPECT_TRUE(fails(self.barrier(), ANYNPU_ABORTED, {"enough"}));
    aborter.join();
    over.count_down();
  });
}

TEST(Waits, DestroyEndsPendingMessages) {
  run_ranks(1, [](Rank& self) {
    Values values(1);
    const Posted& receive = self.irecv(0, values);
    self.destroy();
    EXPECT_TRUE(fails(receive.result, ANYNPU_ABORTED, {"destroyed"}));
  });
}

}  // namespace
}  // namespace anynpu::cpu::test
