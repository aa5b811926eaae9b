#include <gmock/gmock.h>
#include <unistd.h>

#include <numeric>
#include <random>

#include "job.h"
#include "tests/conformance/target.h"

namespace anynpu::test {
namespace {

using testing::AllOf;
using testing::Each;
using testing::ElementsAre;
using testing::HasSubstr;

const std::vector<int> kOneHost{0, 0, 0};
const std::vector<int> kTwoAndOne{0, 0, 2};
const std::vector<int> kTwoAndTwo{0, 0, 2, 2};
const std::vector<int> kInterleaved{0, 1, 0, 3, 1};

// Runs the conformance suite's cases for groups.
void expect_conformance(Job&& job, bool all_dtypes = false) {
  const conformance::Settings settings{.folder = std::filesystem::temp_directory_path() /
                                                 std::format("anynpu-group-test-{}", getpid())};
  std::filesystem::create_directory(settings.folder);
  job.run([&](Rank& rank) {
    conformance::Section section(settings, "group", rank.index, true);
    const auto target = conformance::core_target(rank.context, rank.group);
    check_collectives(section, *target, all_dtypes);
    check_messages(section, *target);
    check_fused(section, *target);
  });
  alarm(0);
  EXPECT_TRUE(print_report(settings));
  std::filesystem::remove_all(settings.folder);
}

// ---- Compositions ----

Plugin& device_with_only_a_float32_sum() {
  Plugin& plugin = new_device("minimal");
  plugin.comm.supports = [](anynpu_comm*, anynpu_collective_kind kind, anynpu_dtype dtype,
                            anynpu_reduce_op reduce, int32_t) {
    return kind == ANYNPU_ALL_REDUCE && dtype == ANYNPU_FLOAT32 && reduce == ANYNPU_SUM ? 1 : 0;
  };
  return plugin;
}

TEST(Compositions, TransfersAndOneSumAreEnough) {
  expect_conformance(Job(kOneHost, {&device_with_only_a_float32_sum()}));
}

TEST(Compositions, WithoutTransfersDataGoesThroughTheHost) {
  Plugin& plugin = device_with_only_a_float32_sum();
  plugin.comm.transfer = nullptr;
  expect_conformance(Job({0, 0}, {&plugin}));
}

TEST(Compositions, APluginNeedsNoCommunicatorAndNoOps) {
  Plugin& plugin = new_device("bare");
  plugin.comm = {};
  plugin.ops = {};
  expect_conformance(Job({0}, {&plugin}));
  expect_conformance(Job({0, 0}, {&plugin}));
}

TEST(Compositions, VendorsMixAcrossHosts) {
  expect_conformance(Job(kTwoAndOne, {&new_device("one"), &host_plugin(), &new_device("other")}));
  Job(kOneHost, {&new_device("one"), &new_device("other")}).run([](Rank& rank) {
    EXPECT_THAT(rank.group->islands(), ElementsAre(0, 1, 0));
  });
}

TEST(Compositions, RanksUseOnlyWhatAllOfThemSupport) {
  Plugin& able = new_device("minimal");
  Job({0, 0}, {&able, &device_with_only_a_float32_sum()}).run([](Rank& rank) {
    std::vector<float> floats{1};
    std::vector<int32_t> integers{rank.index + 1};
    EXPECT_EQ(rank.all_reduce(floats, ANYNPU_FLOAT32), Route::kNative);
    EXPECT_EQ(rank.all_reduce(integers, ANYNPU_INT32), Route::kComposed);
    EXPECT_THAT(integers, ElementsAre(3));
  });
}

TEST(Compositions, ACallIsCountedOnce) {
  reset_stats();
  Job({0, 1}, {&new_device("one"), &new_device("other")}).run([](Rank& rank) {
    std::vector<float> values{1};
    rank.all_reduce(values, ANYNPU_FLOAT32, ANYNPU_AVG);
  });
  EXPECT_THAT(stats(), ElementsAre(testing::Pair("all_reduce", RouteCounts{0, 0, 2})));
}

TEST(Compositions, ALargeReductionGoesInPieces) {
  Job({0, 0}, {&device_with_only_a_float32_sum()}).run([](Rank& rank) {
    std::vector<int64_t> values(2'200'003);
    std::iota(values.begin(), values.end(), rank.index);
    rank.all_reduce(values, ANYNPU_INT64);
    for (int64_t i = 0; const int64_t value : values) ASSERT_EQ(value, (2 * i++) + 1);
  });
}

// ---- Checks ----

TEST(Checks, ABadArgumentIsNamedAndLeavesTheGroupWhole) {
  Job({0, 0}, {&new_device("device")}).run([](Rank& rank) {
    std::vector<float> values{1, 1};
    const Span one{values.data(), 1};
    const Span two{values.data(), 2};
    const auto refusal = [&](const Collective& collective) {
      return error_of(ANYNPU_INVALID_ARGUMENT, [&] { rank.run(collective); });
    };
    EXPECT_THAT(refusal({.kind = ANYNPU_BROADCAST, .root = 2, .recv = &one}),
                HasSubstr("the root is 2; expected a rank from 0 to 1"));
    EXPECT_THAT(refusal({.kind = ANYNPU_ALL_REDUCE, .send = &one}), HasSubstr("output is null"));
    EXPECT_THAT(refusal({.kind = ANYNPU_ALL_REDUCE, .send = &one, .recv = &two}),
                HasSubstr("input has 1 elements but its output has 2"));
    EXPECT_THAT(refusal({ANYNPU_ALL_REDUCE, ANYNPU_FLOAT32, ANYNPU_BXOR, 0, 0, &one, &one}),
                HasSubstr("BXOR is not defined for float32"));
    const Message reserved{.tag = kLowestTag - 1, .buffer = one};
    EXPECT_THAT(
        error_of(ANYNPU_INVALID_ARGUMENT, [&] { rank.group->post(reserved, rank.context, {}); }),
        HasSubstr("the tag is"));
    EXPECT_THAT(
        error_of(ANYNPU_INVALID_ARGUMENT,
                 [&] { rank.group->run({.kind = ANYNPU_BARRIER}, rank.context.on_host()); }),
        HasSubstr("the group is on device"));
    rank.all_reduce(values, ANYNPU_FLOAT32);
    EXPECT_THAT(values, Each(2));
  });
}

TEST(Checks, InputsMayOverlapOutputs) {
  Job(kTwoAndOne).run([](Rank& rank) {
    constexpr size_t kCount = 5000;
    std::vector<int32_t> values(3 * kCount, rank.index);
    const std::array parts{Span{&values[0], kCount}, Span{&values[kCount], kCount},
                           Span{&values[2 * kCount], kCount}};
    rank.run({.kind = ANYNPU_ALL_TO_ALL,
              .dtype = ANYNPU_INT32,
              .send = parts.data(),
              .recv = parts.data()});
    for (size_t i = 0; i < values.size(); ++i) ASSERT_EQ(values[i], i / kCount);
  });
}

// ---- Islands ----

TEST(Islands, TwoAndOneConform) { expect_conformance(Job(kTwoAndOne), true); }
TEST(Islands, LoneRanksConform) { expect_conformance(Job({0, 1, 2})); }
TEST(Islands, InterleavedRanksConform) { expect_conformance(Job(kInterleaved)); }

// The longest parts have from `least` to `most` elements.
void check_random_collective(Rank& rank, std::mt19937& random, anynpu_collective_kind kind,
                             size_t least, size_t most) {
  const int size = rank.group->size();
  const bool has_root = kind == ANYNPU_BROADCAST || kind == ANYNPU_REDUCE ||
                        kind == ANYNPU_GATHER || kind == ANYNPU_SCATTER;
  const int root = has_root ? static_cast<int>(random() % size) : 0;
  const size_t seed = random();
  const bool has_parts = kind >= ANYNPU_ALL_GATHER;
  const bool sums =
      kind == ANYNPU_ALL_REDUCE || kind == ANYNPU_REDUCE || kind == ANYNPU_REDUCE_SCATTER;
  const bool sends_each =
      kind == ANYNPU_REDUCE_SCATTER || kind == ANYNPU_SCATTER || kind == ANYNPU_ALL_TO_ALL;
  const bool takes_each =
      kind == ANYNPU_ALL_GATHER || kind == ANYNPU_GATHER || kind == ANYNPU_ALL_TO_ALL;
  const auto part = [&](int from, int to) {
    const size_t key = has_parts ? (takes_each ? from * 7 : 0) + (sends_each ? to * 13 : 0) : 0;
    std::vector<int32_t> values((least + ((seed + (key * 2654435761U)) % (most - least))) >>
                                (key % 3 * 4));
    std::iota(values.begin(), values.end(), (from * 1000) + (sends_each ? to : 0));
    return values;
  };
  std::vector<std::vector<int32_t>> inputs;
  std::vector<std::vector<int32_t>> expected;
  inputs.reserve(size);
  for (int to = 0; to < (sends_each ? size : 1); ++to) inputs.push_back(part(rank.index, to));
  for (int from = 0; from < size; ++from) {
    const auto theirs = part(from, rank.index);
    if (sums && from > 0) {
      std::ranges::transform(expected[0], theirs, expected[0].begin(), std::plus());
    } else if (sums || takes_each || from == root) {
      expected.push_back(theirs);
    }
  }
  auto outputs = expected;
  std::vector<Span> send;
  std::vector<Span> recv;
  send.reserve(size);
  for (auto& input : inputs) send.push_back({input.data(), input.size()});
  for (auto& output : outputs) {
    if (kind != ANYNPU_BROADCAST || rank.index != root) std::ranges::fill(output, -1);
    recv.push_back({output.data(), output.size()});
  }
  rank.run({.kind = kind,
            .dtype = ANYNPU_INT32,
            .root = root,
            .send = send.data(),
            .recv = recv.data()});
  const bool gets_nothing = (kind == ANYNPU_REDUCE || kind == ANYNPU_GATHER) && rank.index != root;
  EXPECT_TRUE(gets_nothing || outputs == expected) << name_of(kind) << " with seed " << seed;
}

TEST(Islands, RandomCallsOnRandomHostsAreRight) {
  std::mt19937 layouts(1);
  for (int trial = 0; trial < 8; ++trial) {
    std::vector<int> hosts(2 + (layouts() % 6));
    for (size_t rank = 1; rank < hosts.size(); ++rank) {
      hosts[rank] = static_cast<int>(rank);
      if (rank + 1 < hosts.size() || std::ranges::max(std::span(hosts).first(rank)) > 0) {
        hosts[rank] = hosts[layouts() % (rank + 1)];
      }
    }
    Job(hosts).run([&](Rank& rank) {
      std::mt19937 random(trial);
      for (int call = 0; call < 24; ++call) {
        const auto kind = static_cast<anynpu_collective_kind>(1 + (call % 8));
        check_random_collective(rank, random, kind, 0, 40'000 >> (call % 3 * 3));
      }
    });
  }
}

TEST(Islands, LargeCallsGoInPieces) {
  Job(kTwoAndOne).run([](Rank& rank) {
    std::mt19937 random(8);
    check_random_collective(rank, random, ANYNPU_BROADCAST, 4'300'000, 4'400'000);
    check_random_collective(rank, random, ANYNPU_REDUCE, 4'300'000, 4'400'000);
    check_random_collective(rank, random, ANYNPU_ALL_GATHER, 2'900'000, 3'000'000);
    check_random_collective(rank, random, ANYNPU_REDUCE_SCATTER, 2'900'000, 3'000'000);
  });
}

TEST(Islands, EachHostSendsItsDataOnce) {
  constexpr size_t kCount = 8'500'001;
  Job job(kTwoAndTwo);
  job.run([](Rank& rank) {
    std::vector<int32_t> values(kCount);
    std::iota(values.begin(), values.end(), rank.index);
    rank.all_reduce(values, ANYNPU_INT32);
    EXPECT_TRUE(std::all_of(values.begin(), values.end(),
                            [i = 0](int32_t value) mutable { return value == (4 * i++) + 6; }));
  });
  const size_t sent =
      job.network.bytes_between([](int from, int to) { return from < 2 && to >= 2; });
  EXPECT_NEAR(sent, kCount * 4, 30'000);
  EXPECT_EQ(job.network.bytes_between([](int from, int to) { return from / 2 == to / 2; }), 0);
}

TEST(Islands, NarrowSumsAreRoundedOnceAndMeansDoNotOverflow) {
  Job(kTwoAndOne).run([](Rank& rank) {
    for (const size_t count : {3, 30'000}) {
      // In bfloat16, 256 + 1 is 256, but 258 exists.
      std::vector<uint16_t> halves(count, rank.index == 0 ? 0x4380 : 0x3F80);
      rank.all_reduce(halves, ANYNPU_BFLOAT16);
      EXPECT_THAT(halves, Each(0x4381));
      std::vector<int64_t> integers(count, INT64_MAX - (2 * rank.index));
      rank.all_reduce(integers, ANYNPU_INT64, ANYNPU_AVG);
      EXPECT_THAT(integers, Each(INT64_MAX - 2));
    }
  });
}

TEST(Islands, ManyMessagesCrossBeforeAnyIsReceived) {
  Job({0, 1}).run([](Rank& rank) {
    constexpr int kMessages = 1000;
    const int peer = 1 - rank.index;
    const auto length = [](int i) { return i % 100 == 0 ? 50'000 : i % 7; };
    std::list<std::vector<int32_t>> buffers;
    std::vector<std::future<int>> sends(kMessages);
    for (int i = 0; i < kMessages; ++i)
      sends[i] = rank.post(true, peer, i / 2, buffers.emplace_back(length(i), i));
    // Tags in reverse, and the two messages of each in order.
    for (int step = 0; step < kMessages; ++step) {
      const int i = (kMessages - 1 - step) ^ 1;
      std::vector<int32_t> received(length(i) + 1, -1);
      EXPECT_EQ(rank.wait(rank.post(false, peer, i / 2, received)), peer);
      EXPECT_EQ(std::ranges::count(received, i), length(i));
    }
    for (auto& send : sends) rank.wait(std::move(send));
  });
}

TEST(Islands, AnySourceTakesEachMessageOnceFromBothSides) {
  Job(kTwoAndTwo).run([](Rank& rank) {
    constexpr int kEach = 40;
    for (int i = 0; i < kEach && rank.index != 0; ++i) {
      std::vector<int32_t> message(i % 4 == 0 ? 40'000 : 1, (rank.index * 1000) + i);
      rank.wait(rank.post(true, 0, 5, message));
    }
    if (rank.index != 0) return rank.group.reset();
    std::array<int, 4> next{};
    for (int i = 0; i < 3 * kEach; ++i) {
      std::vector<int32_t> message(40'000);
      const int source = rank.wait(rank.post(false, ANYNPU_ANY_SOURCE, 5, message));
      EXPECT_EQ(message[0], (source * 1000) + next.at(source)++);
    }
    std::vector<int32_t> message(1);
    EXPECT_THAT(error_of(ANYNPU_PEER_FAILED,
                         [&] { rank.wait(rank.post(false, ANYNPU_ANY_SOURCE, 5, message)); }),
                HasSubstr("has left the group"));
  });
}

// ---- Failures between islands ----

// Every rank must raise the same, again and again.
void expect_mismatch(const std::function<void(Rank&)>& call, const std::string& text) {
  Job(kTwoAndOne).run([&](Rank& rank) {
    EXPECT_THAT(error_of(ANYNPU_MISMATCH, [&] { call(rank); }), HasSubstr(text));
    EXPECT_THAT(error_of(ANYNPU_MISMATCH, [&] { rank.barrier(); }), HasSubstr(text));
  });
}

TEST(IslandFailures, MismatchesSayWhoAskedForWhat) {
  expect_mismatch(
      [](Rank& rank) {
        std::vector<float> values(rank.index == 1 ? 90'000 : 30'000);
        rank.all_reduce(values, ANYNPU_FLOAT32);
      },
      "ranks 10, 12 asked for all_reduce(float32[30000], SUM); "
      "rank 11 asked for all_reduce(float32[90000], SUM)");
  expect_mismatch(
      [](Rank& rank) {
        float value = 0;
        const Span one{&value, 1};
        rank.run({.kind = ANYNPU_BROADCAST,
                  .dtype = ANYNPU_FLOAT32,
                  .root = rank.index / 2,
                  .recv = &one});
      },
      "rank 12 asked for broadcast(float32[1], root 11)");
  std::array<std::vector<float>, 3> memory;
  memory.fill(std::vector<float>(80'000));
  const auto parts_of = [&](const Rank& rank, std::array<size_t, 3> counts) {
    float* data = memory.at(rank.index).data();
    return std::array<Span, 4>{{{data, counts[0]},
                                {data + 20'000, counts[1]},
                                {data + 40'000, counts[2]},
                                {data + 60'000, counts.at(rank.index)}}};
  };
  expect_mismatch(
      [&](Rank& rank) {
        const auto parts = parts_of(rank, {9000, 9000, rank.index == 2 ? 9001U : 9000U});
        rank.run({.kind = ANYNPU_GATHER,
                  .dtype = ANYNPU_FLOAT32,
                  .send = &parts[3],
                  .recv = parts.data()});
      },
      "in gather, rank 12 sends float32[9001] to rank 10, which expects float32[9000]");
  expect_mismatch(
      [&](Rank& rank) {
        const auto parts = parts_of(rank, rank.index == 0 ? std::array<size_t, 3>{1, 2, 3}
                                                          : std::array<size_t, 3>{3, 2, 1});
        rank.run({.kind = ANYNPU_ALL_GATHER,
                  .dtype = ANYNPU_FLOAT32,
                  .send = &parts[3],
                  .recv = parts.data()});
      },
      "rank 10 asked for all_gather in parts of [1, 2, 3]; ranks 11, 12 asked");
  expect_mismatch(
      [&](Rank& rank) {
        if (rank.index == 2) return rank.barrier();
        const auto parts = parts_of(rank, {});
        const auto matrix = [&](int i) {
          return contiguous_tensor(parts.at(i).data, ANYNPU_FLOAT32, {2, 2});
        };
        rank.group->run(make_op(ANYNPU_OP_MATMUL_ALL_REDUCE, std::array{matrix(0), matrix(1)},
                                std::array{matrix(2)}),
                        rank.context);
      },
      "asked for matmul_all_reduce(float32, M=2, N=2, SUM); rank 12 asked for barrier()");
  expect_mismatch(
      [](Rank& rank) {
        std::vector<int32_t> data(rank.index == 0 ? 50'000 : 40'000);
        if (rank.index == 1) return rank.barrier();
        rank.wait(rank.post(rank.index == 0, 2 - rank.index, 3, data));
      },
      "rank 10 sent int32[50000] with tag 3; rank 12 asked to receive int32[40000], which is too "
      "small");
}

// Rank 3's leader, rank 2, is not in the call either, so nobody waits for rank 3 directly.
void expect_loss_of_last_rank(const std::function<void(Job&, Rank&)>& go, const std::string& text) {
  Job job(kTwoAndTwo);
  job.run([&](Rank& rank) {
    if (rank.index == 3) go(job, rank);
    if (rank.index >= 2) return;
    EXPECT_THAT(error_of(ANYNPU_PEER_FAILED, [&] { rank.barrier(); }), HasSubstr(text));
  });
}

TEST(IslandFailures, ALostRankIsNamedByAllWhoWait) {
  expect_loss_of_last_rank([](Job& job, Rank&) { job.network.cut_off(3); }, "rank 13 has exited");
  expect_loss_of_last_rank([](Job&, Rank& rank) { rank.group.reset(); }, "rank 13 has left");
  expect_loss_of_last_rank([](Job&, Rank& rank) { rank.group->abort("enough"); },
                           "rank 13 aborted the group: enough");
}

TEST(IslandFailures, ARankMayLeaveOnceItsShareIsDone) {
  for (int round = 0; round < 10; ++round) {
    Job({0, 0, 2, 3}).run([](Rank& rank) {
      std::vector<int32_t> message(10, rank.index);
      if (rank.index >= 2) rank.wait(rank.post(rank.index == 3, 5 - rank.index, 0, message));
      std::vector<float> values(50'000, 1);
      rank.all_reduce(values, ANYNPU_FLOAT32);
      rank.group.reset();
      EXPECT_THAT(values, Each(4));
    });
  }
}

TEST(IslandFailures, ATimeoutNamesTheLateRankAndTheLastOperations) {
  Job(kTwoAndTwo).run([](Rank& rank) {
    std::vector<int32_t> data(2);
    for (int i = 0; i < 9; ++i) rank.barrier();
    rank.wait(rank.post(rank.index < 2, (rank.index + 2) % 4, 7, data));
    if (rank.index == 3) return;
    rank.context.timeout = std::chrono::seconds(1);
    const std::string text = error_of(ANYNPU_TIMEOUT, [&] { rank.all_reduce(data, ANYNPU_INT32); });
    EXPECT_THAT(text, AllOf(testing::ContainsRegex("after 1000 ms waiting for ranks? .*13\n"),
                            HasSubstr(":\n  #4 barrier()"), HasSubstr(", tag 7)"),
                            testing::EndsWith("#11 all_reduce(int32[2], SUM)")));
  });
  Job({0, 1}).run([](Rank& rank) {
    if (rank.index == 1) return;
    rank.context.timeout = Milliseconds(100);
    std::vector<int32_t> data(2);
    EXPECT_THAT(error_of(ANYNPU_TIMEOUT, [&] { rank.wait(rank.post(false, 1, 4, data)); }),
                AllOf(HasSubstr("waiting for rank 11 to send a message with tag 4"),
                      HasSubstr("#1 recv(int32[2], from rank 11, tag 4)")));
  });
}

TEST(IslandFailures, AnInterruptEndsTheWaitAndTellsThePeers) {
  Job job({0, 1});
  job.run([&](Rank& rank) {
    rank.context.interrupted = [] { return true; };
    if (rank.index == 0) error_of(ANYNPU_INTERRUPTED, [&] { rank.barrier(); });
    job.wait_for_all();
    std::vector<int32_t> data(1);
    if (rank.index == 0) return;
    EXPECT_THAT(error_of(ANYNPU_PEER_FAILED, [&] { rank.wait(rank.post(false, 0, 0, data)); }),
                AllOf(HasSubstr("rank 10"), HasSubstr("interrupted")));
  });
}

TEST(IslandFailures, DestroyingAGroupEndsItsMessages) {
  Job(kTwoAndOne).run([](Rank& rank) {
    if (rank.index != 0) return;
    std::vector<int32_t> data(50'000);
    std::array messages{rank.post(true, 2, 0, data), rank.post(false, 2, 1, data),
                        rank.post(false, 1, 1, data), rank.post(false, ANYNPU_ANY_SOURCE, 2, data)};
    rank.group.reset();
    for (auto& message : messages) {
      EXPECT_THAT(error_of(ANYNPU_ABORTED, [&] { message.get(); }), HasSubstr("destroyed"));
    }
  });
}

}  // namespace
}  // namespace anynpu::test
