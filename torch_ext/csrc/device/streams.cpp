#include "device/streams.h"

#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <array>
#include <atomic>
#include <mutex>
#include <utility>

#include "anynpu/runtime.h"
#include "bridge.h"

namespace anynpu::torch_ext::device {
namespace {

constexpr int kMaxDevices = 127;  // a device index is one signed byte
// Stream 0 is the default one. A pool of normal streams follows, then one of high priority.
constexpr int kPoolSize = 32;
constexpr int kStreamCount = 1 + (2 * kPoolSize);

// Streams are created on first use and live as long as the process.
struct Streams {
  std::array<std::atomic<Stream*>, kStreamCount> by_id{};
  std::array<std::atomic<unsigned>, 2> handed_out{};  // by priority
  std::atomic<bool> in_use = false;
};

const Plugin* serving_plugin = nullptr;
c10::DeviceIndex device_total = 0;
c10::DeviceIndex home = 0;
std::array<Streams, kMaxDevices> streams;

// Core makes a device current in the SDK for each call. Doing so here would open a context on
// every card, because autograd starts a thread for each.
struct ThreadState {
  c10::DeviceIndex device = -1;
  std::array<uint8_t, kMaxDevices> stream_ids{};
};
thread_local ThreadState current;

c10::Stream stream_with_id(c10::Device device, c10::StreamId id) {
  return c10::Stream(c10::Stream::UNSAFE, device, id);
}

void check_stream(c10::Stream stream) {
  TORCH_CHECK_VALUE(stream.device_type() == kType && stream.id() >= 0 && stream.id() < kStreamCount,
                    "expected a stream of the npu device, but got ", stream);
}

Context context_of(c10::Stream stream) {
  return {
      .plugin = &plugin(), .device = resolve(stream.device()).index(), .stream = handle_of(stream)};
}

Event& event_at(void* event) { return *static_cast<Event*>(event); }

class Guard final : public c10::impl::DeviceGuardImplInterface {
 public:
  c10::DeviceType type() const override { return kType; }
  c10::DeviceIndex deviceCount() const noexcept override { return device_total; }
  c10::DeviceCapability getDeviceCapability(c10::Device) const override { return {}; }

  c10::Device getDevice() const override { return resolve(); }
  void setDevice(c10::Device device) const override { current.device = resolve(device).index(); }
  void uncheckedSetDevice(c10::Device device) const noexcept override {
    current.device = device.index();
  }
  c10::Device exchangeDevice(c10::Device device) const override {
    const c10::Device before = resolve();
    setDevice(device);
    return before;
  }
  void synchronizeDevice(c10::DeviceIndex index) const override {
    translate_errors([&] { synchronize_device(plugin(), resolve({kType, index}).index()); });
  }

  c10::Stream getStream(c10::Device device) const override { return current_stream(device); }
  c10::Stream getDefaultStream(c10::Device device) const override {
    return stream_with_id(resolve(device), 0);
  }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool high_priority) const override {
    device = resolve(device);
    const int pool = high_priority ? 1 : 0;
    const unsigned turn = streams.at(device.index()).handed_out.at(pool)++;
    return stream_with_id(device, 1 + (pool * kPoolSize) + (turn % kPoolSize));
  }
  c10::Stream getNewStream(c10::Device device, int priority) const override {
    return getStreamFromGlobalPool(device, priority < 0);
  }
  c10::Stream exchangeStream(c10::Stream stream) const override {
    check_stream(stream);
    const c10::Stream before = current_stream(stream.device());
    current.stream_ids.at(before.device_index()) = stream.id();
    return before;
  }
  void* getStreamNativeHandle(const c10::Stream stream) const override { return handle_of(stream); }
  bool queryStream(const c10::Stream& stream) const override {
    return translate_errors([&] { return is_idle(context_of(stream)); });
  }
  void synchronizeStream(const c10::Stream& stream) const override {
    translate_errors([&] { synchronize(context_of(stream)); });
  }
  void recordDataPtrOnStream(const c10::DataPtr& data, const c10::Stream& stream) const override {
    c10::getDeviceAllocator(kType)->recordStream(data, stream);
  }

  // An event is null until its first record.
  void record(void** event, const c10::Stream& stream, c10::DeviceIndex index,
              c10::EventFlag flag) const override {
    TORCH_CHECK(index == -1 || index == stream.device_index(), "an event of device ", +index,
                " cannot be recorded on a stream of device ", +stream.device_index());
    translate_errors([&] {
      const Context context = context_of(stream);
      if (*event == nullptr) {
        *event = new Event(plugin(), context.device, flag == c10::EventFlag::BACKEND_DEFAULT);
      }
      event_at(*event).record(context.stream);
    });
  }
  void block(void* event, const c10::Stream& stream) const override {
    if (event != nullptr) translate_errors([&] { event_at(event).block(context_of(stream)); });
  }
  bool queryEvent(void* event) const override {
    return event == nullptr || translate_errors([&] { return event_at(event).done(); });
  }
  void synchronizeEvent(void* event) const override {
    if (event != nullptr) translate_errors([&] { event_at(event).synchronize(); });
  }
  double elapsedTime(void* start, void* end, c10::DeviceIndex) const override {
    TORCH_CHECK_VALUE(start != nullptr && end != nullptr, "both events must be recorded first");
    return translate_errors([&] { return event_at(start).elapsed_ms(event_at(end)); });
  }
  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override {
    delete static_cast<Event*>(event);
  }
};

}  // namespace

void install_guard(int home_device) {
  serving_plugin = &configured_plugin();
  device_total = static_cast<c10::DeviceIndex>(std::min(device_count(plugin()), kMaxDevices));
  home = resolve({kType, static_cast<c10::DeviceIndex>(home_device)}).index();
  plugin().check(plugin().runtime.set_device(home));
  handle_of(current_stream(kType));
  c10::impl::registerDeviceGuard(kType, new Guard());
}

const Plugin& plugin() { return *serving_plugin; }
c10::DeviceIndex count() { return device_total; }
c10::DeviceIndex home_index() { return home; }

c10::Device resolve(c10::Device device) {
  if (!device.has_index()) return {kType, current.device >= 0 ? current.device : home};
  TORCH_CHECK(device.index() < device_total, "there is no device npu:", +device.index(), "; the ",
              plugin().name, " plugin has ", +device_total);
  return device;
}

bool in_use(c10::DeviceIndex index) {
  return index >= 0 && index < device_total && streams.at(index).in_use;
}

c10::Stream current_stream(c10::Device device) {
  device = resolve(device);
  return stream_with_id(device, current.stream_ids.at(device.index()));
}

anynpu_stream* handle_of(c10::Stream stream) {
  check_stream(stream);
  const c10::Device device = resolve(stream.device());
  Streams& table = streams.at(device.index());
  std::atomic<Stream*>& slot = table.by_id.at(stream.id());
  if (slot.load() == nullptr) {
    static std::mutex mutex;
    const std::scoped_lock lock(mutex);
    if (slot.load() == nullptr) {
      translate_errors(
          [&] { slot = new Stream(plugin(), device.index(), stream.id() > kPoolSize); });
      table.in_use = true;
    }
  }
  return slot.load()->handle();
}

}  // namespace anynpu::torch_ext::device
