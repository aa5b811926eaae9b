// What ranks agree on when a communicator is made.
#include <gmock/gmock.h>

#include <future>

#include "tests/sim_ascend/rig.h"

namespace anynpu::test {
namespace {

using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::HasSubstr;

// Calls body(config) for each rank, on a thread with a device of its own.
template <typename Body>
auto on_ranks(Store& store, int size, const Body& body) {
  using Result = std::invoke_result_t<Body, anynpu_comm_config>;
  std::vector<std::future<Result>> ranks(size);
  for (int rank = 0; rank < size; ++rank) {
    ranks[rank] = std::async(std::launch::async, [&, rank] {
      configured_plugin().check(configured_plugin().runtime.set_device(rank));
      return body(store.config(rank, size));
    });
  }
  std::vector<Result> results(size);
  std::ranges::transform(ranks, results.begin(), [](auto& rank) { return rank.get(); });
  return results;
}

TEST(Agreement, ChipsOfDifferentGenerationsFormIslands) {
  Store store;
  store.edit = [](const std::string& key, std::string& value) {
    if (key.ends_with("/1") || key.ends_with("/3")) value = "another chip";
  };
  const auto islands = on_ranks(store, 4, [](const anynpu_comm_config& config) {
    std::vector<int32_t> island(config.size);
    configured_plugin().check(configured_plugin().comm.partition(&config, island.data()));
    return island;
  });
  EXPECT_THAT(islands, Each(ElementsAre(0, 1, 0, 1)));
}

TEST(Agreement, WhatNeedsOneHostIsDeclinedAcrossHosts) {
  for (const bool one_host : {true, false}) {
    Store store;
    store.edit = [&](const std::string& key, std::string& value) {
      // An offer starts with the host's id.
      if (!one_host && key.ends_with("comm/1")) value[0] = 'z';
    };
    const auto answers = on_ranks(store, 2, [](const anynpu_comm_config& config) {
      const Plugin& plugin = configured_plugin();
      const Tensor square = contiguous_tensor(nullptr, ANYNPU_FLOAT16, {256, 256});
      const std::array inputs{square, square};
      const Tensor output = slice(square, 0, 0, 128);
      Op op = make_op(ANYNPU_OP_MATMUL_REDUCE_SCATTER, inputs, {&output, 1});
      plugin.check(plugin.comm.create(&config, &op.comm));
      const std::pair answer(
          plugin.ops.supports(&op) != 0,
          plugin.comm.supports(op.comm, ANYNPU_ALL_GATHER, ANYNPU_INT8, ANYNPU_SUM, 1) != 0);
      plugin.check(plugin.comm.destroy(op.comm));
      return answer;
    });
    const bool is_new = chip() != "910";
    EXPECT_THAT(answers,
                Each(std::pair(is_new && one_host, is_new && (one_host || chip() == "950"))));
  }
}

TEST(Agreement, AFailureOnTheFirstRankReachesAll) {
  Store store;
  anynpu_sim_inject("HcclGetRootInfo", 4, 0, 1);
  const auto errors = on_ranks(store, 3, [](const anynpu_comm_config& config) {
    anynpu_comm* comm = nullptr;
    EXPECT_EQ(configured_plugin().comm.create(&config, &comm), ANYNPU_DEVICE_ERROR);
    return std::string(configured_plugin().abi.last_error());
  });
  EXPECT_THAT(errors,
              Each(HasSubstr("on rank 10: HcclGetRootInfo failed with code 4 (internal error)")));
}

}  // namespace
}  // namespace anynpu::test
