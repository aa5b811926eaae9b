// What compiled ranks rely on: offers to fuse, biases of partial products, and compared details.
#include <gmock/gmock.h>

#include <random>

#include "anynpu/ops.h"
#include "job.h"

namespace anynpu::test {
namespace {

TEST(Offers, AreTakenOnlyIfAllRanksMakeTheSame) {
  for (const std::vector<int>& hosts : {std::vector{0, 0, 0}, {0, 0, 2}, {0, 1, 2}}) {
    Job(hosts).run([](Rank& rank) {
      std::mt19937 shared(0);
      for (int round = 0; round < 60; ++round) {
        std::array<uint64_t, 3> keys{};  // 0 stands for no offer
        for (uint64_t& key : keys) key = shared() % 2 == 0 ? 1 : shared() % 3;
        if (const uint64_t key = keys.at(rank.index); key != 0) {
          EXPECT_EQ(rank.group->offer(key, rank.context), std::ranges::count(keys, key) == 3);
        }
        // Between hosts, short data travels with the signature and long data after it.
        std::vector<int32_t> values(shared() % 2 == 0 ? 2 : 30'000, round + rank.index);
        rank.all_reduce(values, ANYNPU_INT32);
        EXPECT_EQ(std::ranges::count(values, (3 * round) + 3), std::ssize(values));
      }
    });
  }
}

TEST(Offers, FailWhenARankOnAnotherHostLeaves) {
  Job({0, 0, 2}).run([](Rank& rank) {
    if (rank.index == 2) return rank.group.reset();
    EXPECT_THAT(error_of(ANYNPU_PEER_FAILED, [&] { rank.group->offer(1, rank.context); }),
                testing::HasSubstr("rank 12"));
  });
}

// x and w hold ones. Rank 0 has no bias, and each other rank has one that counts its elements.
void check_partial_bias(const Rank& rank, anynpu_op_kind kind, int64_t rows, int32_t chunks) {
  constexpr int64_t kDepth = 2;
  constexpr int64_t kColumns = 1500;
  const int64_t own_rows = kind == ANYNPU_OP_MATMUL_ALL_REDUCE ? rows : rows / 3;
  const int64_t first = kind == ANYNPU_OP_MATMUL_ALL_REDUCE ? 0 : rank.index * own_rows * kColumns;
  std::vector<float> ones(kDepth * kColumns, 1);
  std::vector<float> bias(rows * kColumns);
  for (size_t i = 0; i < bias.size(); ++i) bias[i] = static_cast<float>(i * rank.index);
  std::vector<float> y(own_rows * kColumns);
  const std::array inputs{contiguous_tensor(ones.data(), ANYNPU_FLOAT32, {rows, kDepth}),
                          contiguous_tensor(ones.data(), ANYNPU_FLOAT32, {kDepth, kColumns}),
                          contiguous_tensor(bias.data(), ANYNPU_FLOAT32, {rows, kColumns})};
  const Tensor output = contiguous_tensor(y.data(), ANYNPU_FLOAT32, {own_rows, kColumns});
  Op op = make_op(kind, std::span(inputs).first(rank.index == 0 ? 2 : 3), {&output, 1});
  op.chunks = chunks;
  rank.group->run(op, rank.context);
  for (int64_t i = 0; i < std::ssize(y); ++i) ASSERT_EQ(y[i], 3 * (kDepth + first + i));
}

TEST(PartialBiases, AreReducedWithTheProductOnEveryRoute) {
  const auto check = [](Rank& rank) {
    for (const auto kind : {ANYNPU_OP_MATMUL_ALL_REDUCE, ANYNPU_OP_MATMUL_REDUCE_SCATTER}) {
      check_partial_bias(rank, kind, 6, 0);
      check_partial_bias(rank, kind, 450, 4);
    }
  };
  Job({0, 0, 0}).run(check);
  Job({0, 0, 2}).run(check);
  Plugin& device = new_device("device");
  device.ops.supports = host_plugin().ops.supports;
  device.ops.launch = [](const Op* op, const anynpu_call* call) {
    EXPECT_FALSE(communicates(op->kind)) << "a device's plugin does not know this form of bias";
    return host_plugin().ops.launch(op, call);
  };
  Job({0, 0, 0}, {&device}).run(check);
}

TEST(Details, AreComparedOnOneHostAndBetweenHosts) {
  const std::string start(300, 'x');
  using Texts = std::array<std::string, 3>;  // the two details, and what the error shows
  for (const std::vector<int>& hosts : {std::vector{0, 0, 0}, {0, 0, 2}}) {
    for (const Texts& texts : {Texts{"sizes [2, 3]", "sizes [3, 2]", "sizes [3, 2])"},
                               Texts{start + "a", start + "b", "xx... (hash"}}) {
      Job(hosts).run([&](Rank& rank) {
        std::vector<int32_t> values(30'000, 1);
        const Span all{values.data(), values.size()};
        Collective sum{.kind = ANYNPU_ALL_REDUCE,
                       .dtype = ANYNPU_INT32,
                       .send = &all,
                       .recv = &all,
                       .detail = texts[0].c_str()};
        rank.run(sum);
        EXPECT_EQ(values.back(), 3);
        sum.detail = texts.at(rank.index / 2).c_str();
        const std::string error = error_of(ANYNPU_MISMATCH, [&] { rank.run(sum); });
        for (const std::string& phrase : {texts[0].substr(0, 20), texts[2], {"rank 12 asked"}}) {
          EXPECT_THAT(error, testing::HasSubstr(phrase));
        }
      });
    }
  }
}

}  // namespace
}  // namespace anynpu::test
