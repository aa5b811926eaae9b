// Deadlines, aborts, and what ranks agree on when a communicator is made.
#include <gmock/gmock.h>

#include <future>

#include "tests/sim_ascend/rig.h"

namespace anynpu::test {
namespace {

using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::HasSubstr;

// Rank 1 never comes.
class MissingPeer : public testing::Test, protected Rig {
 protected:
  MissingPeer() { use(0); }

  anynpu_status all_reduce(anynpu_comm* on, const anynpu_call& with) {
    const Span span{memory(4), 1};
    const Collective collective{
        .kind = ANYNPU_ALL_REDUCE, .dtype = ANYNPU_FLOAT32, .send = &span, .recv = &span};
    return plugin.comm.launch(on, &collective, &with);
  }

  anynpu_event* mark(anynpu_stream* stream) {
    anynpu_event* made = event();
    check(runtime.event_record(made, stream));
    return made;
  }

  char first_byte(const void* data, anynpu_stream* stream) {
    char value = 0;
    check(runtime.copy(&value, data, 1, ANYNPU_DEVICE_TO_HOST, stream));
    check(runtime.stream_synchronize(stream));
    return value;
  }

  anynpu_comm* comm = comms(2)[0];
};

TEST_F(MissingPeer, EveryKindOfWaitEndsAtTheDeadline) {
  char pageable = 0;
  const std::vector<std::function<anynpu_status(anynpu_stream*)>> waits{
      runtime.stream_synchronize,
      [&](anynpu_stream* stream) { return runtime.event_synchronize(mark(stream)); },
      [&](anynpu_stream*) { return runtime.device_synchronize(); },
      [&](anynpu_stream* stream) {
        return runtime.copy(&pageable, memory(1), 1, ANYNPU_DEVICE_TO_HOST, stream);
      }};
  for (const auto& wait : waits) {
    anynpu_comm* lonely = comms(2)[0];
    const anynpu_call hurried = call(20);
    check(all_reduce(lonely, hurried));
    EXPECT_EQ(wait(hurried.stream), ANYNPU_TIMEOUT);
    EXPECT_THAT(plugin.abi.last_error(), HasSubstr("all_reduce timed out after 20 ms"));
    EXPECT_EQ(plugin.comm.async_error(lonely), ANYNPU_TIMEOUT);
    EXPECT_EQ(all_reduce(lonely, hurried), ANYNPU_TIMEOUT);
    destroy(lonely);
  }
}

TEST_F(MissingPeer, OnlyStreamsThatDependOnTheCollectiveLoseTheirWork) {
  const anynpu_call stuck = call();
  anynpu_stream* dependent = call().stream;
  anynpu_stream* latecomer = call().stream;
  anynpu_stream* unrelated = call().stream;
  void* data = memory(1);
  anynpu_event* before = mark(stuck.stream);
  check(runtime.event_synchronize(before));
  check(all_reduce(comm, stuck));
  anynpu_event* after = mark(stuck.stream);
  check(runtime.stream_wait_event(dependent, after));
  check(runtime.stream_wait_event(unrelated, before));
  check(runtime.set_bytes(data, 7, 1, unrelated));

  check(plugin.comm.abort(comm, "enough"));
  check(runtime.stream_wait_event(latecomer, after));
  EXPECT_EQ(first_byte(data, unrelated), 7);
  EXPECT_EQ(runtime.event_synchronize(before), ANYNPU_OK);
  for (anynpu_stream* stream : {stuck.stream, dependent, latecomer}) {
    EXPECT_EQ(runtime.stream_synchronize(stream), ANYNPU_ABORTED);
    EXPECT_STREQ(plugin.abi.last_error(), "enough");
  }
  EXPECT_EQ(runtime.event_synchronize(after), ANYNPU_ABORTED);

  if (chip() == "910") return;  // it can't empty a stream
  int32_t done = 0;
  check(runtime.event_query(after, &done));
  EXPECT_EQ(done, 1);
  check(runtime.set_bytes(data, 9, 1, dependent));
  EXPECT_EQ(first_byte(data, dependent), 9);
}

TEST_F(MissingPeer, AnAbortFromAThreadWithoutADeviceEndsAWait) {
  const anynpu_call stuck = call(chip() == "910" ? 200 : 600'000);
  check(all_reduce(comm, stuck));
  auto aborted = std::async(std::launch::async, [&] {
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
    return plugin.comm.abort(comm, "enough");
  });
  EXPECT_NE(runtime.stream_synchronize(stuck.stream), ANYNPU_OK);
  EXPECT_EQ(aborted.get(), ANYNPU_OK);
}

TEST_F(MissingPeer, AStreamThatCannotBeEmptiedIsNotWaitedFor) {
  const anynpu_call stuck = call();
  check(all_reduce(comm, stuck));
  anynpu_sim_inject("aclrtStreamAbort", 424242, 0, 1);
  check(plugin.comm.abort(comm, "enough"));
  anynpu_sim_inject("aclrtStreamAbort", 0, 0, 0);
  for (int attempt = 0; attempt < 2; ++attempt) {
    EXPECT_EQ(runtime.stream_synchronize(stuck.stream), ANYNPU_ABORTED);
    EXPECT_THAT(plugin.abi.last_error(),
                HasSubstr(chip() == "910" ? "enough" : "aclrtStreamAbort failed with code 424242"));
  }
}

TEST_F(MissingPeer, AFailureOutlivesItsCommunicatorUntilANewOneIsMade) {
  const std::array stuck{call(), call()};
  check(all_reduce(comm, stuck[0]));
  check(runtime.stream_wait_event(stuck[1].stream, mark(stuck[0].stream)));
  check(plugin.comm.abort(comm, "enough"));
  destroy(comm);
  EXPECT_EQ(runtime.stream_synchronize(stuck[0].stream), ANYNPU_ABORTED);
  if (chip() == "910") return;  // its streams stay blocked for a while
  comms(2);
  EXPECT_EQ(runtime.device_synchronize(), ANYNPU_OK);
}

TEST_F(MissingPeer, ACommunicatorWhoseWorkIsDroppedFailsToo) {
  anynpu_comm* behind = comms(2)[0];
  anynpu_comm* idle = comms(2)[0];
  const anynpu_call shared = call();
  check(all_reduce(comm, shared));
  check(all_reduce(behind, shared));
  check(plugin.comm.abort(comm, "enough"));
  EXPECT_EQ(plugin.comm.async_error(behind), ANYNPU_ABORTED);
  EXPECT_THAT(plugin.abi.last_error(), HasSubstr("another communicator: enough"));
  EXPECT_EQ(plugin.comm.async_error(idle), ANYNPU_OK);
}

// The device runs on after a fault, and only the stream of the fault would show it.
TEST_F(MissingPeer, AFailedCollectiveFailsTheStreamThatWaitedForIt) {
  const auto pair = comms(2);
  const anynpu_call stuck = call();
  anynpu_stream* dependent = call().stream;
  check(all_reduce(pair[0], stuck));
  check(runtime.stream_wait_event(dependent, mark(stuck.stream)));
  destroy(pair[1]);
  EXPECT_NE(runtime.stream_synchronize(dependent), ANYNPU_OK);
  EXPECT_THAT(plugin.abi.last_error(), HasSubstr("all_reduce"));
  EXPECT_NE(plugin.comm.async_error(pair[0]), ANYNPU_OK);
}

TEST_F(MissingPeer, AFaultThatAQuerySeesFirstStillFailsTheStreamThatWaited) {
  for (const bool asks_the_stream : {false, true}) {
    const auto pair = comms(2);
    const anynpu_call stuck = call();
    anynpu_stream* dependent = call().stream;
    check(all_reduce(pair[0], stuck));
    anynpu_event* end = mark(stuck.stream);
    check(runtime.stream_wait_event(dependent, end));
    destroy(pair[1]);
    int32_t done = 0;
    while ((asks_the_stream ? runtime.stream_query(stuck.stream, &done)
                            : runtime.event_query(end, &done)) == ANYNPU_OK) {
      ASSERT_EQ(done, 0);
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
    EXPECT_EQ(runtime.stream_synchronize(dependent), ANYNPU_DEVICE_ERROR);
    EXPECT_EQ(plugin.comm.async_error(pair[0]), ANYNPU_DEVICE_ERROR);
  }
}

TEST(Destroy, LetsQueuedWorkFinish) {
  Rig rig;
  const auto comms = rig.comms(2);
  std::array<Span, 2> spans{};
  anynpu_call call{};
  for (int rank = 0; rank < 2; ++rank) {
    rig.use(rank);
    call = rig.call();
    spans.at(rank) = {rig.memory(1), 1};
    rig.check(rig.runtime.set_bytes(spans.at(rank).data, 3 + rank, 1, call.stream));
    const Collective sum{.kind = ANYNPU_ALL_REDUCE,
                         .dtype = ANYNPU_INT8,
                         .send = &spans.at(rank),
                         .recv = &spans.at(rank)};
    rig.check(rig.plugin.comm.launch(comms[rank], &sum, &call));
  }
  for (anynpu_comm* comm : comms) rig.destroy(comm);
  char result = 0;
  rig.check(rig.runtime.copy(&result, spans[1].data, 1, ANYNPU_DEVICE_TO_HOST, call.stream));
  rig.check(rig.runtime.stream_synchronize(call.stream));
  EXPECT_EQ(result, 7);
}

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
      if (!one_host && key.ends_with("/1")) value[0] = 'z';  // an offer starts with the host's id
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
