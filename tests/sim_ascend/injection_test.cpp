// Makes each SDK call of a scenario fail in turn. The error must reach the caller with the SDK's
// code and text, and nothing may leak.
#include <gmock/gmock.h>

#include "tests/sim_ascend/rig.h"

namespace anynpu::test {
namespace {

using ::testing::HasSubstr;

constexpr int kCode = 424242;

// What stays behind when its own release fails.
const std::map<std::string, std::string> kReleases{{"aclrtFree", "device_memory"},
                                                   {"aclrtFreeHost", "pinned_memory"},
                                                   {"aclrtDestroyNotify", "notify"},
                                                   {"aclrtDestroyStream", "stream"},
                                                   {"aclrtDestroyEvent", "event"},
                                                   {"aclDestroyTensor", "aclTensor"},
                                                   {"aclDestroyScalar", "aclScalar"},
                                                   {"aclDestroyIntArray", "aclIntArray"},
                                                   {"HcclCommDestroy", "communicator"},
                                                   {"RemoveGraph", "GE graph"},
                                                   {"aclDestroyAclOpExecutor", "aclOpExecutor"}};

// Returns the errors and warnings.
std::string play(const std::function<void(Rig&)>& scenario) {
  Rig rig;
  set_log_sink([&](anynpu_log_level, std::string_view text) { rig.errors += text; });
  const auto error = failure_of([&] {
    rig.use(0);
    scenario(rig);
  });
  if (error) rig.note(*error);
  rig.release();
  set_log_sink(nullptr);
  return rig.errors;
}

// Returns the names of the calls that it made fail.
std::vector<std::string> fail_each_call(const std::function<void(Rig&)>& scenario,
                                        std::string_view spared = "") {
  play(scenario);  // gets past the calls that are made once in a process
  auto before = counts(anynpu_sim_calls());
  EXPECT_EQ(play(scenario), "");
  std::vector<std::string> names;
  for (const auto& [name, total] : counts(anynpu_sim_calls())) {
    if (name == spared) continue;
    if (total > before[name]) names.push_back(name);
    for (int skip = 0; skip < total - before[name]; ++skip) {
      SCOPED_TRACE(std::format("call {} of {}", skip, name));
      auto expected = counts(anynpu_sim_live());
      const int earlier = counts(anynpu_sim_calls())[name];
      anynpu_sim_inject(name.c_str(), kCode, skip, 1);
      const std::string errors = play(scenario);
      anynpu_sim_inject(name.c_str(), 0, 0, 0);
      if (counts(anynpu_sim_calls())[name] - earlier <= skip)
        continue;  // a poll that was not needed

      EXPECT_THAT(errors, HasSubstr(name + ": injected failure"));
      EXPECT_THAT(errors, HasSubstr(name.starts_with("aclCreate")
                                        ? name + " returned null"
                                        : std::format("{} failed with code {}", name, kCode)));
      if (kReleases.contains(name)) ++expected[kReleases.at(name)];
      EXPECT_EQ(counts(anynpu_sim_live()), expected);
    }
  }
  return names;
}

void run(Rig& rig, const anynpu_call& call, anynpu_op_kind kind, const std::vector<Tensor>& inputs,
         const std::vector<Tensor>& outputs, anynpu_reduce_op reduce = ANYNPU_SUM,
         const std::vector<double>& scalars = {}, anynpu_comm* comm = nullptr) {
  constexpr uint64_t kValue = 0x3C00;
  Op op = make_op(kind, inputs, outputs, reduce, scalars);
  op.value = &kValue;
  op.comm = comm;
  if (rig.plugin.ops.supports(&op) != 0) rig.check(rig.plugin.ops.launch(&op, &call));
}

TEST(Injection, Runtime) {
  const auto names = fail_each_call([](Rig& rig) {
    const anynpu_runtime_table& runtime = rig.runtime;
    static std::array<char, 64> pageable;
    anynpu_device_info info{};
    int32_t done = 0;
    float ms = 0;
    void* pinned = nullptr;
    rig.check(runtime.device_info(&info));
    rig.check(runtime.pinned_alloc(64, &pinned));
    rig.later([&runtime, pinned] { return runtime.pinned_free(pinned, 64); });
    void* data = rig.memory(64);
    anynpu_stream* first = rig.call().stream;
    anynpu_stream* second = rig.call().stream;
    anynpu_event* start = rig.event(true);
    anynpu_event* end = rig.event(true);
    rig.check(runtime.event_record(start, first));
    rig.check(runtime.set_bytes(data, 1, 64, first));
    rig.check(runtime.copy(pinned, data, 64, ANYNPU_DEVICE_TO_HOST, first));
    rig.check(runtime.event_record(end, first));
    rig.check(runtime.stream_wait_event(second, end));
    rig.check(runtime.copy(data, pageable.data(), 64, ANYNPU_HOST_TO_DEVICE, second));
    rig.check(runtime.event_query(end, &done));
    rig.check(runtime.stream_query(second, &done));
    rig.check(runtime.event_synchronize(end));
    rig.check(runtime.event_elapsed_ms(start, end, &ms));
    anynpu_gate* gate = nullptr;
    if (const anynpu_status status = runtime.gate_create(&gate); status != ANYNPU_UNSUPPORTED) {
      rig.check(status);
      rig.later([&runtime, gate] { return runtime.gate_destroy(gate); });
      rig.check(runtime.gate_open(gate, first));
      rig.check(runtime.gate_wait(gate, second));
    }
    rig.check(runtime.device_synchronize());
    if (chip() != "910") rig.check(runtime.stream_abort(first));
  });
  EXPECT_THAT(names, testing::IsSupersetOf({"aclrtMalloc", "aclrtStreamWaitEvent"}));
}

TEST(Injection, Ops) {
  const auto names = fail_each_call([](Rig& rig) {
    const anynpu_call call = rig.call();
    const Tensor x = rig.tensor(ANYNPU_FLOAT16, {32, 32});
    const Tensor y = rig.tensor(ANYNPU_FLOAT16, {32, 32});
    const Tensor data = rig.tensor(ANYNPU_FLOAT4_E2M1_X2, {32, 16});
    const Tensor scale = rig.tensor(ANYNPU_FLOAT8_E8M0, {32, 1});
    const Tensor integers = contiguous_tensor(x.data, ANYNPU_INT32, {4});
    run(rig, call, ANYNPU_OP_FILL, {}, {x});
    run(rig, call, ANYNPU_OP_COPY, {transposed(x)}, {y});
    run(rig, call, ANYNPU_OP_ELTWISE, {x, x}, {y}, ANYNPU_SUM, {2, 3});
    for (const auto reduce : {ANYNPU_AVG, ANYNPU_PRODUCT, ANYNPU_MIN, ANYNPU_MAX}) {
      run(rig, call, ANYNPU_OP_ELTWISE, {x, x}, {y}, reduce);
    }
    for (const auto reduce : {ANYNPU_BAND, ANYNPU_BOR, ANYNPU_BXOR}) {
      run(rig, call, ANYNPU_OP_ELTWISE, {integers, integers}, {integers}, reduce);
    }
    run(rig, call, ANYNPU_OP_MATMUL, {x, x}, {y});
    run(rig, call, ANYNPU_OP_MATMUL, {x, x, x}, {y});
    run(rig, call, ANYNPU_OP_MX_QUANTIZE, {x}, {data, scale});
    run(rig, call, ANYNPU_OP_MX_MATMUL, {data, scale, data, scale}, {y});
  });
  EXPECT_THAT(names, testing::IsSupersetOf({"aclnnAddmm", "aclnnDivGetWorkspaceSize"}));
  EXPECT_EQ(std::ranges::count(names, "aclnnQuantMatmulV5"), chip() == "950" ? 1 : 0);
}

// One thread drives both ranks, since launches only queue.
void on_two_ranks(Rig& rig,
                  const std::function<void(int, anynpu_comm*, const anynpu_call&)>& body) {
  const auto comms = rig.comms(2);
  std::vector<anynpu_call> calls;
  for (int rank = 0; rank < 2; ++rank) {
    rig.use(rank);
    body(rank, comms[rank], calls.emplace_back(rig.call()));
  }
  for (int rank = 0; rank < 2; ++rank) {
    rig.use(rank);
    rig.check(rig.runtime.stream_synchronize(calls[rank].stream));
    rig.check(rig.plugin.comm.async_error(comms[rank]));
  }
}

TEST(Injection, Collectives) {
  const auto names = fail_each_call([](Rig& rig) {
    on_two_ranks(rig, [&](int rank, anynpu_comm* comm, const anynpu_call& call) {
      auto* in = static_cast<float*>(rig.memory(64));
      auto* out = static_cast<float*>(rig.memory(64));
      const auto launch = [&](anynpu_collective_kind kind, const std::vector<Span>& send,
                              const std::vector<Span>& recv, int uneven = 0) {
        const Collective collective{
            .kind = kind, .dtype = ANYNPU_FLOAT32, .send = send.data(), .recv = recv.data()};
        if (rig.plugin.comm.supports(comm, kind, ANYNPU_FLOAT32, ANYNPU_SUM, uneven) == 0) return;
        rig.check(rig.plugin.comm.launch(comm, &collective, &call));
      };
      const std::vector<Span> sends{{in, 1}, {in + 1, 1}};
      const std::vector<Span> receives{{out, 1}, {out + 1, 1}};
      const std::vector<Span> uneven{{out, 1}, {out + 1, 2}};
      for (const auto kind : {ANYNPU_BARRIER, ANYNPU_BROADCAST, ANYNPU_ALL_REDUCE, ANYNPU_REDUCE,
                              ANYNPU_ALL_GATHER, ANYNPU_REDUCE_SCATTER, ANYNPU_ALL_TO_ALL}) {
        launch(kind, sends, receives);
      }
      launch(ANYNPU_ALL_GATHER, {uneven[rank]}, uneven, 1);
      launch(ANYNPU_REDUCE_SCATTER, uneven, {uneven[rank]}, 1);
      const Message message{
          .is_send = rank, .peer = 1 - rank, .dtype = ANYNPU_UINT8, .buffer = {in, 4}};
      rig.check(rig.plugin.comm.transfer(comm, &message, 1, &call));
    });
  });
  EXPECT_THAT(names, testing::IsSupersetOf({"HcclCommInitAll", "HcclReduce", "HcclCommDestroy"}));
}

TEST(Injection, FusedOps) {
  const auto scenario = [](Rig& rig) {
    on_two_ranks(rig, [&](int /*rank*/, anynpu_comm* comm, const anynpu_call& call) {
      const Tensor x = rig.tensor(ANYNPU_FLOAT16, {2, 256});
      const Tensor y = rig.tensor(ANYNPU_FLOAT16, {4, 2});
      const Tensor gathered = rig.tensor(ANYNPU_FLOAT16, {4, 256});
      const std::vector inputs{x, transposed(x), contiguous_tensor(x.data, x.dtype, {2})};
      run(rig, call, ANYNPU_OP_MATMUL_ALL_REDUCE, inputs, {slice(y, 0, 0, 2)}, ANYNPU_SUM, {},
          comm);
      run(rig, call, ANYNPU_OP_MATMUL_REDUCE_SCATTER, inputs, {slice(y, 0, 0, 1)}, ANYNPU_SUM, {},
          comm);
      run(rig, call, ANYNPU_OP_ALL_GATHER_MATMUL, inputs, {y, gathered}, ANYNPU_SUM, {}, comm);
    });
  };
  // A communicator that is left behind would keep an A2's fused ops for itself.
  const auto names = fail_each_call(scenario, "HcclCommDestroy");
  EXPECT_EQ(std::ranges::count(names, "aclnnAllGatherMatmul"), chip() == "910" ? 0 : 1);
}

TEST(Injection, RootInfo) {
  const auto names = fail_each_call([](Rig& rig) {
    Store store;
    const anynpu_comm_config config = store.config(0, 1);
    anynpu_comm* comm = nullptr;
    rig.check(rig.plugin.comm.create(&config, &comm));
    rig.adopt(comm);
  });
  EXPECT_THAT(names, testing::IsSupersetOf({"HcclGetRootInfo", "HcclCommInitRootInfo"}));
}

TEST(Injection, Graph) {
  if (std::string_view(configured_plugin().abi.describe()).find("op by op") != std::string::npos) {
    GTEST_SKIP() << "this config has no GE";
  }
  const auto names = fail_each_call([](Rig& rig) {
    const Tensor x = rig.tensor(ANYNPU_FLOAT16, {2, 2});
    const Tensor shape = contiguous_tensor(nullptr, x.dtype, {2, 2});
    const std::array<int32_t, 2> operands{0, 0};
    const std::array<anynpu_node, 2> nodes{{{.kind = ANYNPU_NODE_INPUT, .result = shape},
                                            {.kind = ANYNPU_NODE_MATMUL,
                                             .operands = operands.data(),
                                             .operand_count = 2,
                                             .result = shape}}};
    const int32_t output = 1;
    anynpu_graph* graph = nullptr;
    rig.check(rig.plugin.graph.build(nodes.data(), nodes.size(), &output, 1, &graph));
    rig.later([&rig, graph] { return rig.plugin.graph.destroy(graph); });
    for (const anynpu_call& call : {rig.call(), rig.call()}) {
      void* y = rig.memory(extent_bytes(x));
      rig.check(rig.plugin.graph.run(graph, &x.data, &y, &call));
    }
  });
  EXPECT_THAT(names, testing::IsSupersetOf({"CompileGraph", "RunGraphWithStreamAsync"}));
}

}  // namespace
}  // namespace anynpu::test
