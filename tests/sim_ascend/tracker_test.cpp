// Core's tracker on a device whose streams can be aborted, or on the 910 can't.
#include <gmock/gmock.h>

#include <future>
#include <list>

#include "anynpu/group.h"
#include "anynpu/workspace.h"
#include "tests/sim_ascend/rig.h"

namespace anynpu::test {
namespace {

// Rank 1 never comes.
class MissingPeer : public testing::Test {
 protected:
  MissingPeer() {
    set_log_sink([](anynpu_log_level, std::string_view) {});
  }
  ~MissingPeer() override {
    for (const auto& group : groups) group->abort("the test has ended");
    groups.clear();
    set_log_sink(nullptr);
  }

  Group& new_group() {
    std::ranges::move(Group::create_all(plugin, std::array{0, 1}), std::back_inserter(groups));
    return *groups[groups.size() - 2];
  }

  Context new_stream(Milliseconds timeout = {}) {
    Context context = streams.emplace_back(plugin, 0).context();
    context.timeout = timeout;
    return context;
  }

  void* all_reduce(Group& group, const Context& context) {
    const Span span{memory.allocate(4), 1};
    group.run({.kind = ANYNPU_ALL_REDUCE, .dtype = ANYNPU_FLOAT32, .send = &span, .recv = &span},
              context);
    return span.data;
  }

  Event& mark(const Context& context) {
    Event& event = events.emplace_back(plugin, 0);
    event.record(context.stream);
    return event;
  }

  static char first_byte(const void* data, const Context& context) {
    char value = 0;
    copy_bytes(context, &value, data, 1, ANYNPU_DEVICE_TO_HOST);
    synchronize(context);
    return value;
  }

  static std::string error_of(const std::function<void()>& body) {
    const auto failure = failure_of(body);
    return failure ? failure->what() : "no error";
  }

  const Plugin& plugin = configured_plugin();
  std::list<Stream> streams;
  std::list<Event> events;
  Workspace memory{new_stream()};
  std::vector<std::shared_ptr<Group>> groups;
};

TEST_F(MissingPeer, EveryKindOfWaitEndsAtTheDeadline) {
  const std::vector<std::function<void(const Context&)>> waits{
      synchronize, [&](const Context& context) { mark(context).synchronize(); },
      [&](const Context&) { synchronize_device(plugin, 0); },
      [&](const Context& context) { first_byte(memory.allocate(1), context); }};
  for (const auto& wait : std::span(waits).first(chip() == "910" ? 1 : waits.size())) {
    Group& group = new_group();
    const Context hurried = new_stream(Milliseconds(20));
    all_reduce(group, hurried);
    const auto timed_out = testing::HasSubstr("all_reduce timed out after 20 ms");
    EXPECT_THAT(error_of([&] { wait(hurried); }), timed_out);
    EXPECT_THAT(error_of([&] { group.check_health(); }), timed_out);
    EXPECT_THAT(error_of([&] { all_reduce(group, hurried); }), timed_out);
  }
}

TEST_F(MissingPeer, OnlyWhatComesAfterTheCollectiveIsLost) {
  if (chip() == "910") GTEST_SKIP() << "it can't empty a stream";
  Group& group = new_group();
  const Context stuck = new_stream();
  const Context dependent = new_stream();
  const Context latecomer = new_stream();
  const Context unrelated = new_stream();
  const std::array data{memory.allocate(1), memory.allocate(1), memory.allocate(1)};
  const Event& before = mark(stuck);
  const void* sum = all_reduce(group, stuck);
  const Event& after = mark(stuck);
  set_bytes(dependent, data[0], 5, 1);
  after.block(dependent);
  set_bytes(dependent, data[1], 6, 1);
  before.block(unrelated);
  set_bytes(unrelated, data[2], 7, 1);

  group.abort("enough");
  after.block(latecomer);
  before.synchronize();
  for (const Context& context : {stuck, dependent, latecomer}) {
    EXPECT_EQ(error_of([&] { synchronize(context); }), "enough");
    EXPECT_EQ(error_of([&] { is_idle(context); }), "enough");
  }
  EXPECT_EQ(error_of([&] { after.synchronize(); }), "enough");
  EXPECT_EQ(first_byte(data[0], dependent), 5);
  EXPECT_EQ(first_byte(data[2], unrelated), 7);
  for (const void* lost : {sum, static_cast<const void*>(data[1])}) {
    EXPECT_THAT(error_of([&] { first_byte(lost, unrelated); }), testing::EndsWith("enough"));
  }
  set_bytes(dependent, data[1], 9, 1);
  EXPECT_EQ(first_byte(data[1], dependent), 9);
}

TEST_F(MissingPeer, AnAbortFromAThreadWithoutADeviceEndsAWait) {
  Group& group = new_group();
  const Context stuck = new_stream();
  all_reduce(group, stuck);
  const auto aborted = std::async(std::launch::async, [&] {
    std::this_thread::sleep_for(Milliseconds(10));
    group.abort("enough");
  });
  EXPECT_EQ(error_of([&] { synchronize(stuck); }), "enough");
  aborted.wait();
}

TEST_F(MissingPeer, AGroupWhoseWorkComesLaterFailsTooAndAnIdleOneDoesNot) {
  if (chip() == "910") GTEST_SKIP() << "each group would take seconds to destroy";
  Group& first = new_group();
  Group& behind = new_group();
  Group& idle = new_group();
  const Context shared = new_stream();
  all_reduce(first, shared);
  all_reduce(behind, shared);
  first.abort("enough");
  while (!failure_of([&] { behind.check_health(); })) std::this_thread::yield();
  EXPECT_THAT(error_of([&] { behind.check_health(); }),
              testing::HasSubstr("another group's failed work: enough"));
  EXPECT_EQ(error_of([&] { idle.check_health(); }), "no error");
}

TEST_F(MissingPeer, AFusedOpWaitsAtItsGateAndNotOnTheHost) {
  if (chip() == "910") GTEST_SKIP() << "it has no fused ops";
  Group& group = new_group();
  Context stuck = new_stream();
  stuck.may_defer = true;
  const auto square = [&] { return memory.tensor(ANYNPU_FLOAT16, std::array<int64_t, 2>{4, 4}); };
  const std::array inputs{square(), square()};
  const Tensor product = square();
  EXPECT_EQ(group.run(make_op(ANYNPU_OP_MATMUL_ALL_REDUCE, inputs, {&product, 1}), stuck),
            Route::kNative);
  const void* sum = all_reduce(group, stuck);
  EXPECT_FALSE(is_idle(stuck));
  group.abort("enough");
  for (const void* lost : {sum, static_cast<const void*>(product.data)}) {
    EXPECT_THAT(error_of([&] { first_byte(lost, stuck); }), testing::EndsWith("enough"));
  }
  set_bytes(stuck, product.data, 9, 1);
  EXPECT_EQ(first_byte(product.data, stuck), 9);
}

TEST(Destroy, LetsQueuedWorkFinish) {
  const Plugin& plugin = configured_plugin();
  auto groups = Group::create_all(plugin, std::array{0, 1});
  const auto sum_on = [&](int rank) {
    const Stream stream(plugin, rank);
    Workspace memory(stream.context());
    const Span span{memory.allocate(1), 1};
    set_bytes(stream.context(), span.data, 3 + rank, 1);
    std::exchange(groups[rank], nullptr)
        ->run({.kind = ANYNPU_ALL_REDUCE, .dtype = ANYNPU_INT8, .send = &span, .recv = &span},
              stream.context());
    char sum = 0;
    copy_bytes(stream.context(), &sum, span.data, 1, ANYNPU_DEVICE_TO_HOST);
    synchronize(stream.context());
    return sum;
  };
  auto other = std::async(std::launch::async, sum_on, 1);
  EXPECT_EQ(sum_on(0), 7);
  EXPECT_EQ(other.get(), 7);
}

}  // namespace
}  // namespace anynpu::test
