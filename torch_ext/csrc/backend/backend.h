// The torch.distributed backend "anynpu": checks c10d's arguments and hands them to an executor.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <string>
#include <thread>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>
#include <vector>

#include "anynpu/group.h"
#include "backend/gloo_transport.h"
#include "backend/interrupts.h"
#include "compat/debug_wrapper.h"
#include "compat/flight_recorder.h"

namespace anynpu::torch_ext {

class GroupExecutor;
class RequestBuilder;

inline constexpr const char* kBackendName = "anynpu";

// What only Python can do.
struct PythonServices {
  c10::intrusive_ptr<c10d::Backend> (*make_gloo)(const c10::intrusive_ptr<c10d::Store>& store,
                                                 const std::string& prefix, int rank, int size,
                                                 Milliseconds timeout);
  bool (*is_device_enabled)();
};

class Backend final : public c10d::Backend {
 public:
  using WorkPtr = c10::intrusive_ptr<c10d::Work>;
  using Tensors = std::vector<at::Tensor>;
  using TensorLists = std::vector<Tensors>;
  using Sizes = std::vector<int64_t>;

  // Called on all ranks.
  Backend(const c10d::DistributedBackendOptions& options, PythonServices python);
  Backend(c10::intrusive_ptr<c10d::Store> store, int rank, const Options& options,
          PythonServices python);
  ~Backend() override;

  // The backend of this kind, also from inside torch's debug wrapper; else null.
  static Backend* unwrap(c10d::Backend& backend);
  static std::string default_group_name();
  // Ends all backends' threads before the interpreter does.
  static void prepare_for_exit();

  void run(const Op& op, c10::Device device);
  bool offer(uint64_t key, c10::Device device);

  // In collectives.cpp.
  WorkPtr broadcast(Tensors& tensors, const c10d::BroadcastOptions& opts) override;
  WorkPtr allreduce(Tensors& tensors, const c10d::AllreduceOptions& opts) override;
  WorkPtr allreduce_sparse(Tensors& tensors, const c10d::AllreduceOptions& opts) override;
  WorkPtr allreduce_coalesced(Tensors& tensors,
                              const c10d::AllreduceCoalescedOptions& opts) override;
  WorkPtr reduce(Tensors& tensors, const c10d::ReduceOptions& opts) override;
  WorkPtr allgather(TensorLists& outputs, Tensors& inputs,
                    const c10d::AllgatherOptions& opts) override;
  WorkPtr allgather_coalesced(TensorLists& outputs, Tensors& inputs,
                              const c10d::AllgatherOptions& opts) override;
  WorkPtr all_gather_single(at::Tensor& output, at::Tensor& input,
                            const c10d::AllgatherOptions& opts) override;
  WorkPtr all_gather_single_coalesced(Tensors& outputs, Tensors& inputs,
                                      const c10d::AllgatherOptions& opts) override;
  WorkPtr reduce_scatter(Tensors& outputs, TensorLists& inputs,
                         const c10d::ReduceScatterOptions& opts) override;
  WorkPtr reduce_scatter_single(at::Tensor& output, at::Tensor& input,
                                const c10d::ReduceScatterOptions& opts) override;
  WorkPtr reduce_scatter_single_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::ReduceScatterOptions& opts) override;
  WorkPtr gather(TensorLists& outputs, Tensors& inputs, const c10d::GatherOptions& opts) override;
  WorkPtr gather_single(at::Tensor& output, at::Tensor& input,
                        const c10d::GatherOptions& opts) override;
  WorkPtr scatter(Tensors& outputs, TensorLists& inputs, const c10d::ScatterOptions& opts) override;
  WorkPtr alltoall(Tensors& outputs, Tensors& inputs, const c10d::AllToAllOptions& opts) override;
  WorkPtr all_to_all_single(at::Tensor& output, at::Tensor& input, Sizes& output_splits,
                            Sizes& input_splits, const c10d::AllToAllOptions& opts) override;
  WorkPtr barrier(const c10d::BarrierOptions& opts) override;
  void monitoredBarrier(const c10d::BarrierOptions& opts, bool wait_all_ranks) override;
  WorkPtr send(Tensors& tensors, int peer, int tag) override;
  WorkPtr recv(Tensors& tensors, int peer, int tag) override;
  WorkPtr recvAnysource(Tensors& tensors, int tag) override;

  // In backend.cpp.
  // NOLINTNEXTLINE(readability-const-return-type): c10d's signature
  const std::string getBackendName() const override { return kBackendName; }
  c10::intrusive_ptr<Options> getBackendOptions() override;
  void setTimeout(Milliseconds timeout) override;
  void setGroupUid(const std::string& name) override;
  uint64_t getSequenceNumberForGroup() override { return sequence_; }
  bool supportsSplitting() const override { return true; }
  c10::intrusive_ptr<c10d::Backend> split(const c10::intrusive_ptr<c10d::Store>& store,
                                          const std::vector<int>& ranks,
                                          const c10::intrusive_ptr<Options>& opts) override;
  // On the host, batch_isend_irecv should return one Work per message, as with Gloo.
  bool supportsCoalescing() const override { return !all_use_host_plugin_ && has_device_executor_; }
  void startCoalescing() override;
  WorkPtr endCoalescing() override;
  void eagerConnectSingleDevice(at::Device device) override { executor_for(device); }
  c10d::ErrorType getError() override;
  void abort() override;
  void shutdown() override;

 private:
  void check_rank(const char* what, int64_t rank) const;
  template <typename CallOptions>
  WorkPtr submit(RequestBuilder& builder, const CallOptions& opts);
  WorkPtr post(const Tensors& tensors, bool is_send, int peer, int tag);
  // Whether this thread is between startCoalescing() and endCoalescing().
  [[nodiscard]] bool is_coalescing() const { return coalescer_ == std::this_thread::get_id(); }
  WorkPtr after_issue(WorkPtr work);

  GroupExecutor& executor_for(c10::Device device);
  void open_device_executor(c10::Device device);
  GroupOptions group_options(const std::string& part);
  [[nodiscard]] std::vector<std::shared_ptr<GroupExecutor>> executors() const;

  Origin origin_;
  PythonServices python_;
  c10::intrusive_ptr<c10d::Store> store_;
  c10::intrusive_ptr<compat::OptionsWithOwner> options_;
  std::vector<int> global_ranks_;
  std::string prefix_;
  std::atomic<Milliseconds> timeout_;
  std::atomic<uint64_t> sequence_ = 0;
  std::atomic<int> monitored_barriers_ = 0;

  GlooConnections gloo_;
  std::shared_ptr<GroupExecutor> host_executor_;
  bool all_use_host_plugin_ = false;
  std::mutex device_mutex_;
  std::atomic<bool> has_device_executor_ = false;
  std::shared_ptr<GroupExecutor> device_executor_;  // the host executor again, if that serves both

  std::atomic<std::thread::id> coalescer_;
  std::vector<WorkPtr> coalesced_;

  c10::intrusive_ptr<Backend> latest_split_;

  c10d::ProcessGroup* owner_ = nullptr;  // only until the group has been named
  compat::FlightRecorder recorder_;
};

}  // namespace anynpu::torch_ext
