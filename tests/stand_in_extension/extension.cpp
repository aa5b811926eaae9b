// A stand-in for torch_npu and torch_mlu: it owns PrivateUse1 and reaches the simulated SDK through
// the configured plugin. Like torch_npu it queues its work on the host. That queue is drained only
// when a stream's handle is fetched or the host waits, so a launch that skips the fetch overtakes
// it.
#include <ATen/EmptyTensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/view_native.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/util/strides.h>
#include <torch/library.h>

#include <atomic>
#include <deque>
#include <map>
#include <mutex>

#include "anynpu/runtime.h"

namespace {

constexpr auto kType = c10::kPrivateUse1;
constexpr c10::DeviceIndex kDevices = 2;
constexpr int64_t kPlainLayout = 2;

struct State {
  std::recursive_mutex mutex;
  std::deque<std::function<void()>> host_queue;
  std::map<std::pair<int, c10::StreamId>, anynpu::Stream> streams;
  std::map<const void*, int64_t> layouts;  // by storage
  std::vector<at::Tensor> uploads;
  std::atomic<c10::StreamId> last_stream = 0;
  bool has_native_handle = false;
};

State& state = *new State;
thread_local c10::DeviceIndex current_device = 0;
thread_local std::array<c10::StreamId, kDevices> current_streams{};

const anynpu::Plugin& plugin() { return anynpu::configured_plugin(); }

c10::Device resolve(c10::Device device) {
  return device.has_index() ? device : c10::Device(kType, current_device);
}

c10::Stream stream_on(c10::Device device, c10::StreamId id) {
  return c10::Stream(c10::Stream::UNSAFE, resolve(device), id);
}

c10::Stream current_stream(c10::Device device) {
  return stream_on(device, current_streams.at(resolve(device).index()));
}

anynpu::Context context_of(c10::Stream stream) {
  const std::scoped_lock lock(state.mutex);
  const std::pair<int, c10::StreamId> key{stream.device_index(), stream.id()};
  return state.streams.try_emplace(key, plugin(), key.first).first->second.context();
}

void defer(std::function<void()> work) {
  const std::scoped_lock lock(state.mutex);
  state.host_queue.push_back(std::move(work));
}

void drain() {
  const std::scoped_lock lock(state.mutex);
  for (const auto& work : std::exchange(state.host_queue, {})) work();
}

anynpu::Context drained(c10::Stream stream) {
  drain();
  return context_of(stream);
}

// ---- Devices, streams and events ----

struct Guard final : c10::impl::DeviceGuardImplInterface {
  static anynpu::Event& event_at(void* event) { return *static_cast<anynpu::Event*>(event); }

  c10::DeviceType type() const override { return kType; }
  c10::DeviceIndex deviceCount() const noexcept override { return kDevices; }
  c10::Device getDevice() const override { return {kType, current_device}; }
  void setDevice(c10::Device device) const override { uncheckedSetDevice(device); }
  void uncheckedSetDevice(c10::Device device) const noexcept override {
    current_device = resolve(device).index();
  }
  c10::Device exchangeDevice(c10::Device device) const override {
    return {kType, std::exchange(current_device, resolve(device).index())};
  }

  c10::Stream getStream(c10::Device device) const override { return current_stream(device); }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool /*urgent*/) const override {
    return stream_on(device, ++state.last_stream);
  }
  // torch_mlu has neither of the next two.
  c10::Stream getNewStream(c10::Device device, int priority) const override {
    if (!state.has_native_handle) return DeviceGuardImplInterface::getNewStream(device, priority);
    return getStreamFromGlobalPool(device, false);
  }
  void* getStreamNativeHandle(const c10::Stream stream) const override {
    if (!state.has_native_handle) return DeviceGuardImplInterface::getStreamNativeHandle(stream);
    return drained(stream).stream;
  }
  c10::Stream exchangeStream(c10::Stream stream) const override {
    return stream_on(stream.device(),
                     std::exchange(current_streams.at(stream.device_index()), stream.id()));
  }
  bool queryStream(const c10::Stream& stream) const override { return is_idle(drained(stream)); }
  void synchronizeStream(const c10::Stream& stream) const override { synchronize(drained(stream)); }

  void record(void** event, const c10::Stream& stream, c10::DeviceIndex /*index*/,
              c10::EventFlag /*flag*/) const override {
    if (*event == nullptr) *event = new anynpu::Event(plugin(), stream.device_index());
    defer([event = *event, stream] { event_at(event).record(context_of(stream).stream); });
  }
  void block(void* event, const c10::Stream& stream) const override {
    if (event != nullptr) defer([=] { event_at(event).block(context_of(stream).stream); });
  }
  bool queryEvent(void* event) const override {
    drain();
    return event == nullptr || event_at(event).done();
  }
  void synchronizeEvent(void* event) const override {
    drain();
    if (event != nullptr) event_at(event).synchronize();
  }
  void destroyEvent(void* event, c10::DeviceIndex /*index*/) const noexcept override {
    defer([event] { delete static_cast<anynpu::Event*>(event); });
  }
};

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex /*index*/) const override { return true; }
};

// ---- Tensors ----

// Never frees, which spares it all tracking of streams.
struct Allocator final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    const anynpu::DeviceGuard guard(plugin(), current_device);
    void* data = nullptr;
    plugin().check(plugin().runtime.device_alloc(bytes + 64, &data));
    return {data, c10::Device(kType, current_device)};
  }
  void copy_data(void* /*to*/, const void* /*from*/, size_t /*bytes*/) const override {
    TORCH_CHECK_NOT_IMPLEMENTED(false, "the stand-in has no lazy clones");
  }
};

Allocator allocator;

at::Tensor empty_strided(c10::IntArrayRef shape, c10::IntArrayRef strides,
                         std::optional<at::ScalarType> dtype, std::optional<at::Layout> /*layout*/,
                         std::optional<at::Device> device, std::optional<bool> /*pinned*/) {
  const c10::DeviceGuard guard(resolve(*device));
  return at::detail::empty_strided_generic(shape, strides, &allocator,
                                           c10::DispatchKeySet(c10::DispatchKey::PrivateUse1),
                                           c10::dtype_or_default(dtype));
}

at::Tensor empty(c10::IntArrayRef shape, std::optional<at::ScalarType> dtype,
                 std::optional<at::Layout> layout, std::optional<at::Device> device,
                 std::optional<bool> pinned, std::optional<at::MemoryFormat> /*format*/) {
  return empty_strided(shape, c10::contiguous_strides(shape), dtype, layout, device, pinned);
}

// The tensor as a view of a host copy of its whole storage.
at::Tensor mirror(const at::Tensor& tensor, bool with_values) {
  const auto bytes = static_cast<int64_t>(tensor.storage().nbytes());
  const at::Tensor host = at::empty({bytes}, at::kByte);
  if (with_values) {
    const anynpu::Context context = drained(current_stream(tensor.device()));
    copy_bytes(context, host.data_ptr(), tensor.storage().data(), bytes, ANYNPU_DEVICE_TO_HOST);
    synchronize(context);
  }
  return at::empty({0}, tensor.scalar_type())
      .set_(host.storage(), tensor.storage_offset(), tensor.sizes(), tensor.strides());
}

at::Tensor copy_from(const at::Tensor& from, const at::Tensor& to, bool /*non_blocking*/) {
  const at::Tensor source = from.is_cpu() ? from : mirror(from, true);
  if (to.is_cpu()) return to.copy_(source);
  const at::Tensor staged = mirror(to, to.nbytes() != to.storage().nbytes()).copy_(source);
  defer([staged, data = to.storage().mutable_data(), stream = current_stream(to.device())] {
    const c10::Storage& bytes = state.uploads.emplace_back(staged).storage();
    copy_bytes(context_of(stream), data, bytes.data(), bytes.nbytes(), ANYNPU_HOST_TO_DEVICE);
  });
  return to;
}

at::Tensor copy_from_and_resize(const at::Tensor& from, const at::Tensor& to) {
  if (to.sizes() != from.sizes()) to.set_data(at::empty(from.sizes(), to.options()));
  return copy_from(from, to, false);
}

void fallback(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  at::native::cpu_fallback(op, stack);
}

int64_t get_layout(const at::Tensor& tensor) {
  const std::scoped_lock lock(state.mutex);
  return state.layouts.try_emplace(tensor.storage().data(), kPlainLayout).first->second;
}

void set_layout(const at::Tensor& tensor, int64_t layout) {
  const std::scoped_lock lock(state.mutex);
  state.layouts[tensor.storage().data()] = layout;
}

void start(bool has_native_handle) {
  state.has_native_handle = has_native_handle;
  c10::impl::registerDeviceGuard(kType, new Guard());
  at::RegisterPrivateUse1HooksInterface(new Hooks());
}

}  // namespace

namespace torch_mlu {

struct MLUStream {
  [[nodiscard]] void* stream() const;

  c10::Stream wrapped;
};

void* MLUStream::stream() const { return drained(wrapped).stream; }

}  // namespace torch_mlu

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("_copy_from", copy_from);
  library.impl("_copy_from_and_resize", copy_from_and_resize);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("view", at::native::view);
  library.impl("_reshape_alias", at::native::_reshape_alias);
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&fallback>());
}

// Not a fragment: torch_npu claims the whole namespace.
TORCH_LIBRARY(npu, library) { library.def("get_npu_format", get_layout); }

TORCH_LIBRARY(stand_in, library) {
  library.def("start", start);
  library.def("set_layout", set_layout);
  library.def("new_stream_id", []() -> int64_t { return ++state.last_stream; });
  library.def("queued", []() -> int64_t {
    const std::scoped_lock lock(state.mutex);
    return std::ssize(state.host_queue);
  });
}
