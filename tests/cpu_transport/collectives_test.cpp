#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <random>
#include <thread>

#include "plugins/cpu/comm/exchange.h"
#include "tests/cpu_transport/ranks.h"

namespace anynpu::cpu::test {
namespace {

using Values = std::vector<int32_t>;

// Element i of what `from` sends to `to`.
int32_t value_of(int round, int from, int to, size_t i) {
  return static_cast<int32_t>((i * 7) % 1'000'003) + (round * 31) + (from * 1009) + (to * 13);
}

// Mostly short, with some that take several steps.
size_t draw_count(std::mt19937& random, int ranks) {
  const std::array<size_t, 6> limits{1, 4, 100, 5000, 70'000, 1'500'000U / ranks};
  return random() % limits.at(random() % limits.size());
}

// Every rank draws the same plan from the same seed, and checks its own part against it.
void run_random_collective(Rank& self, int round, std::mt19937& random) {
  const auto kind = static_cast<anynpu_collective_kind>(1 + (random() % 8));
  const int n = self.size;
  const int me = self.rank;
  const int root = static_cast<int>(random() % n);
  const bool in_place = random() % 2 == 0;
  const bool rooted = kind == ANYNPU_BROADCAST || kind == ANYNPU_REDUCE || kind == ANYNPU_GATHER ||
                      kind == ANYNPU_SCATTER;
  const bool gathers = kind == ANYNPU_ALL_GATHER || kind == ANYNPU_GATHER;
  const bool scatters = kind == ANYNPU_REDUCE_SCATTER || kind == ANYNPU_SCATTER;
  const bool deals = scatters || kind == ANYNPU_ALL_TO_ALL;
  const bool collects = gathers || kind == ANYNPU_ALL_TO_ALL;
  const bool sums = !collects && kind != ANYNPU_BROADCAST && kind != ANYNPU_SCATTER;
  std::vector<size_t> counts(n * n);
  for (size_t& count : counts) count = draw_count(random, deals || collects ? 2 * n : 1);
  const auto count = [&](int from, int to) {
    return counts[(collects ? from * n : 0) + (deals ? to : 0)];
  };
  const auto part = [&](int from, int to) {
    Values values(count(from, to));
    for (size_t i = 0; i < values.size(); ++i) values[i] = value_of(round, from, deals ? to : 0, i);
    return values;
  };

  std::vector<Values> sent(deals ? n : 1);
  std::vector<Values> received(collects ? n : 1);
  std::vector<Span> send(sent.size());
  std::vector<Span> recv;
  for (int to = 0; to < std::ssize(sent); ++to) send[to] = span_of(sent[to] = part(me, to));
  for (int from = 0; Values& values : received) {
    values.assign(count(from++, me) + 1, -1);  // the last one guards against overruns
    recv.push_back({values.data(), values.size() - 1});
  }
  const bool aliased = kind == ANYNPU_BROADCAST ? me == root : in_place && !(deals && collects);
  if (aliased) {
    std::ranges::copy(sent[deals ? me : 0], received[collects ? me : 0].begin());
    send[deals ? me : 0] = recv[collects ? me : 0];
  }
  const bool sends = kind != ANYNPU_BROADCAST && (kind != ANYNPU_SCATTER || me == root);
  const bool receives = me == root || (kind != ANYNPU_REDUCE && kind != ANYNPU_GATHER);
  SCOPED_TRACE(testing::Message() << name_of(kind) << " in round " << round << " of " << n);
  ASSERT_TRUE(succeeds(self.launch({.kind = kind,
                                    .dtype = ANYNPU_INT32,
                                    .root = rooted ? root : 0,
                                    .send = sends ? send.data() : nullptr,
                                    .recv = receives ? recv.data() : nullptr})));

  for (int to = 0; const Values& values : sent) ASSERT_TRUE(values == part(me, to++));
  for (int from = 0; receives && from < std::ssize(received); ++from) {
    Values expected = part(collects || sums ? from : root, me);
    for (int other = 1; sums && other < n; ++other) {
      std::ranges::transform(expected, part(other, me), expected.begin(), std::plus());
    }
    expected.push_back(-1);
    ASSERT_TRUE(received[from] == expected) << "from " << from;
  }
}

TEST(Collectives, RandomOnesMatchTheirDefinition) {
  for (const int size : {1, 2, 3, 5, 8}) {
    run_ranks(size, [](Rank& self) {
      std::mt19937 random(self.size);
      for (int round = 0; round < 240 / (self.size + 1) && !HasFailure(); ++round) {
        run_random_collective(self, round, random);
      }
    });
  }
}

TEST(Collectives, FloatsAreFoldedInRankOrderAtEverySize) {
  for (const int size : {2, 4}) {
    run_ranks(size, [](Rank& self) {
      const auto input = [](int rank, size_t i) {
        return std::ldexp(static_cast<float>((i * 2654435761U) % 9973) - 5000, (rank * 7) - 9);
      };
      for (const size_t count : {3, 1000, 300'001}) {
        for (const anynpu_reduce_op op : {ANYNPU_SUM, ANYNPU_AVG, ANYNPU_PREMUL_SUM}) {
          std::vector<float> values(count);
          std::vector<float> expected(count);
          for (size_t i = 0; i < count; ++i) {
            values[i] = input(self.rank, i);
            for (int rank = 0; rank < self.size; ++rank) {
              expected[i] += input(rank, i) * (op == ANYNPU_PREMUL_SUM ? 1 << rank : 1);
            }
            if (op == ANYNPU_AVG) expected[i] /= self.size;
          }
          const Span span = span_of(values);
          const double factor = 1 << self.rank;
          ASSERT_TRUE(succeeds(
              self.launch({ANYNPU_ALL_REDUCE, ANYNPU_FLOAT32, op, 0, factor, &span, &span})));
          EXPECT_TRUE(values == expected) << count << " " << name_of(op);
        }
      }
    });
  }
}

TEST(Collectives, BadArgumentsLeaveTheGroupWorking) {
  run_ranks(2, [](Rank& self) {
    const Span none{};
    EXPECT_TRUE(fails(self.launch({.kind = ANYNPU_BROADCAST, .root = 2, .recv = &none}),
                      ANYNPU_INVALID_ARGUMENT, {"root is 2"}));
    EXPECT_TRUE(fails(self.launch({ANYNPU_ALL_REDUCE, ANYNPU_FLOAT32, ANYNPU_BXOR}),
                      ANYNPU_UNSUPPORTED, {"BXOR", "float32"}));
    EXPECT_TRUE(succeeds(self.barrier()));
  });
}

// The last rank differs from the others by `change`.
void expect_disagreement(anynpu_collective_kind kind, size_t count,
                         const std::function<void(Collective&, Span*, Span*)>& change,
                         const std::vector<std::string>& phrases) {
  run_ranks(3, [&](Rank& self) {
    Values memory(6 * (count + 1));
    std::array<Span, 6> spans{};
    for (size_t i = 0; i < spans.size(); ++i) spans.at(i) = {&memory[i * (count + 1)], count};
    Collective collective{
        .kind = kind, .dtype = ANYNPU_INT32, .send = &spans[0], .recv = &spans[3]};
    if (self.rank == 2) change(collective, &spans[0], &spans[3]);
    EXPECT_TRUE(fails(self.launch(collective), ANYNPU_MISMATCH, phrases));
    EXPECT_TRUE(fails(self.barrier(), ANYNPU_MISMATCH, phrases));
  });
}

TEST(Collectives, DisagreementRaisesOnAllRanks) {
  for (const size_t count : {0, 5, 400'000}) {
    const std::string n = std::to_string(count);
    const std::string more = std::to_string(count + 1);
    const auto longer = [](Collective&, Span* send, Span* recv) { ++send->count, ++recv->count; };
    expect_disagreement(ANYNPU_ALL_REDUCE, count, longer,
                        {"ranks 0, 1 asked for all_reduce(int32[" + n + "], SUM)",
                         "rank 2 asked for all_reduce(int32[" + more + "], SUM)"});
    for (const auto kind : {ANYNPU_BROADCAST, ANYNPU_REDUCE}) {
      expect_disagreement(kind, count, longer, {"rank 2 asked for", more});
    }
    for (const auto kind : {ANYNPU_ALL_GATHER, ANYNPU_REDUCE_SCATTER}) {
      expect_disagreement(kind, count, longer,
                          {"rank 2 asked for", std::to_string((3 * count) + 1)});
    }
    for (const auto kind : {ANYNPU_GATHER, ANYNPU_SCATTER, ANYNPU_ALL_TO_ALL}) {
      expect_disagreement(kind, count, longer,
                          {"rank 2", "int32[" + n + "]", "int32[" + more + "]"});
    }
    expect_disagreement(ANYNPU_ALL_REDUCE, count,
                        [](Collective& c, Span*, Span*) { c.dtype = ANYNPU_FLOAT32; },
                        {"int32", "float32"});
    expect_disagreement(ANYNPU_REDUCE, count,
                        [](Collective& c, Span*, Span*) { c.reduce = ANYNPU_MAX; }, {"SUM", "MAX"});
    expect_disagreement(ANYNPU_BROADCAST, count, [](Collective& c, Span*, Span*) { c.root = 2; },
                        {"root 0", "root 2"});
    expect_disagreement(ANYNPU_BROADCAST, count,
                        [](Collective& c, Span*, Span*) { c.kind = ANYNPU_BARRIER; },
                        {"broadcast", "rank 2 asked for barrier"});
    expect_disagreement(
        ANYNPU_ALL_TO_ALL, count, [](Collective&, Span*, Span* recv) { ++recv[1].count; },
        {std::format("rank 1 sends int32[{}] to rank 2, which expects int32[{}]", n, more)});
  }
}

TEST(Collectives, SplitsOfOneTotalAreCompared) {
  const auto shift = [](Collective& c, Span* send, Span* recv) {
    Span* parts = c.kind == ANYNPU_ALL_GATHER ? recv : send;
    ++parts[0].count, --parts[1].count;
  };
  for (const auto kind : {ANYNPU_ALL_GATHER, ANYNPU_REDUCE_SCATTER}) {
    expect_disagreement(kind, 5, shift, {"[5, 5, 5]; rank 2 asked", "parts of [6, 4, 5]"});
  }
}

TEST(Collectives, DetailsAreCompared) {
  expect_disagreement(ANYNPU_ALL_REDUCE, 5,
                      [](Collective& c, Span*, Span*) { c.detail = "sizes [2, 3]"; },
                      {"ranks 0, 1 asked for all_reduce(int32[5], SUM);",
                       "rank 2 asked for all_reduce(int32[5], SUM, sizes [2, 3])"});
  run_ranks(2, [](Rank& self) {
    std::string detail(5000, 'x');
    int32_t value = 1;
    const Span one{&value, 1};
    const Collective sum{.kind = ANYNPU_ALL_REDUCE,
                         .dtype = ANYNPU_INT32,
                         .send = &one,
                         .recv = &one,
                         .detail = detail.c_str()};
    EXPECT_TRUE(succeeds(self.launch(sum)));
    EXPECT_EQ(value, 2);
    if (self.rank == 1) detail.back() = 'y';
    EXPECT_TRUE(
        fails(self.launch(sum), ANYNPU_MISMATCH, {"rank 0 asked", "rank 1 asked", "xx..."}));
  });
}

TEST(Offers, AreTakenOnlyIfAllRanksMakeTheSame) {
  run_ranks(3, [](Rank& self) {
    std::mt19937 shared(0);
    for (int round = 0; round < 300; ++round) {
      std::array<uint64_t, 3> keys{};  // 0 stands for no offer
      for (uint64_t& key : keys) key = shared() % 2 == 0 ? 1 : shared() % 3;
      if (const uint64_t key = keys.at(self.rank); key != 0) {
        int32_t unanimous = -1;
        EXPECT_TRUE(
            succeeds(result_of(comm_table().offer(self.comm, key, &self.call, &unanimous))));
        EXPECT_EQ(unanimous, std::ranges::count(keys, key) == 3);
      }
      std::vector<int32_t> values(round % 50 == 0 ? 400'000 : 2, round + self.rank);
      EXPECT_TRUE(succeeds(self.all_reduce(values)));
      EXPECT_EQ(values.back(), (3 * round) + 3);
    }
  });
}

TEST(Offers, FailWhenAPeerLeaves) {
  run_ranks(2, [](Rank& self) {
    if (self.rank == 1) return self.destroy();
    int32_t unanimous = 0;
    EXPECT_TRUE(fails(result_of(comm_table().offer(self.comm, 1, &self.call, &unanimous)),
                      ANYNPU_PEER_FAILED, {"rank 1 has left the group"}));
  });
}

TEST(Exchanges, SlotsSurviveUntilEveryRankHasReleasedThem) {
  run_ranks(3, [](Rank& self) {
    std::mt19937 random(self.rank);
    for (int64_t lag = 0; lag < Exchange::kDepth; ++lag) {
      Exchange exchange(self.comm, Signature(), self.call);
      constexpr int64_t kTiles = 21;
      for (int64_t step = 0; step < kTiles + lag; ++step) {
        if (random() % 8 == 0) std::this_thread::sleep_for(std::chrono::microseconds(300));
        if (step < kTiles) {
          exchange.acquire()[Exchange::kSlotBytes - 1] = std::byte((step * 3) + self.rank);
          exchange.publish();
        }
        if (step < lag) continue;
        for (int rank = 0; const void* slot : exchange.read_all(step - lag)) {
          EXPECT_EQ(static_cast<const uint8_t*>(slot)[Exchange::kSlotBytes - 1],
                    ((step - lag) * 3) + rank++);
        }
        exchange.release(step - lag);
      }
      exchange.finish();
    }
  });
}

TEST(Exchanges, AnAbandonedOneFailsThePeers) {
  run_ranks(2, [](Rank& self) {
    if (self.rank == 0) {
      EXPECT_TRUE(fails(self.barrier(), ANYNPU_PEER_FAILED, {"rank 1 failed during barrier()"}));
    } else {
      const Exchange exchange(self.comm, Signature(), self.call);
    }
  });
}

TEST(Huge, MoreThanFourGibibytes) {
  constexpr size_t kBytes = (size_t{1} << 32) + 4099;
  constexpr std::array<size_t, 4> kMarks{0, (size_t{1} << 31) + 1, size_t{1} << 32, kBytes - 1};
  run_ranks(2, [&](Rank& self) {
    // Pages that are only read cost no memory, so only rank 0's buffer is real.
    auto* data = static_cast<uint8_t*>(
        mmap(nullptr, kBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    ASSERT_NE(data, MAP_FAILED);
    madvise(data, kBytes, MADV_HUGEPAGE);
    const auto expect_marks = [&](int first) {
      for (const size_t at : kMarks) EXPECT_TRUE(self.rank == 1 || data[at] == first++) << at;
    };
    for (int mark = 1; const size_t at : kMarks) data[at] = self.rank == 0 ? 100 : mark++;
    const Span span{data, kBytes};
    EXPECT_TRUE(
        succeeds(self.launch({ANYNPU_REDUCE, ANYNPU_UINT8, ANYNPU_SUM, 0, 1, &span, &span})));
    expect_marks(101);
    EXPECT_TRUE(succeeds(self.transfer({{self.rank, 1 - self.rank, 0, ANYNPU_UINT8, span}})));
    expect_marks(1);
    munmap(data, kBytes);
  });
}

}  // namespace
}  // namespace anynpu::cpu::test
