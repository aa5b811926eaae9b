// Devices, memory, streams and events.
#include <cstring>
#include <thread>

#include "target.h"

namespace anynpu::conformance {
namespace {

void require_refusal(const Plugin& plugin, anynpu_status status) {
  require(status != ANYNPU_OK, "the call succeeded");
  require(std::strlen(plugin.abi.last_error()) > 0, "the failure has no text");
}

void check_devices(Section& section, const Context& context) {
  const Plugin& plugin = *context.plugin;
  const auto current = [&] {
    int32_t device = -2;
    plugin.runtime.get_device(&device);
    return device;
  };
  section.check("device info", [&] {
    const anynpu_device_info info = device_info(plugin, context.device);
    require(info.name[0] != 0 && strnlen(info.name, sizeof(info.name)) < sizeof(info.name),
            "the name is empty or has no end");
    require(info.total_bytes > 0 && info.free_bytes <= info.total_bytes, "{} of {} bytes are free",
            info.free_bytes, info.total_bytes);
  });
  section.check("each thread has its own device", [&] {
    const int last = device_count(plugin) - 1;
    int32_t seen = -2;
    std::thread([&] {
      plugin.runtime.set_device(last);
      seen = current();
    }).join();
    require(seen == last && current() == context.device, "the threads have devices {} and {}", seen,
            current());
  });
  section.check("a device that does not exist", [&] {
    require_refusal(plugin, plugin.runtime.set_device(device_count(plugin)));
    require(current() == context.device, "the current device became {}", current());
  });
}

void check_memory(Section& section, Target& target) {
  const Context& context = target.context;
  const Plugin& plugin = *context.plugin;
  const auto& runtime = plugin.runtime;
  section.check("memory is aligned", [&] {
    for (const size_t bytes : {1, 513, 1 << 21}) {
      void* data = nullptr;
      plugin.check(runtime.device_alloc(bytes, &data));
      plugin.check(runtime.device_free(data, bytes));
      require(data != nullptr && reinterpret_cast<uintptr_t>(data) % 64 == 0, "got {}", data);
    }
  });
  section.check("too much memory", [&] {
    void* data = nullptr;
    const anynpu_status status = runtime.device_alloc(size_t{1} << 58, &data);
    require_refusal(plugin, status);
    require(status == ANYNPU_OUT_OF_MEMORY, "the status is {}", int{status});
  });
  for (const int64_t bytes : {1, 4099}) {
    const Values values = random_values(ANYNPU_UINT8, bytes, 1);
    section.check(std::format("copy and set {} bytes", bytes), [&] {
      Arena& arena = target.fresh_arena();
      const Tensor from = arena.tensor(ANYNPU_UINT8, {bytes}, values);
      const Tensor copied = arena.tensor(ANYNPU_UINT8, {bytes}, Layout::kOffset);
      const Tensor set = arena.tensor(ANYNPU_UINT8, {bytes}, Layout::kOffset);
      arena.expect(copied, {values});
      arena.expect(set, {Values(bytes, 201)});
      arena.run([&] {
        copy_bytes(context, copied.data, from.data, bytes, ANYNPU_DEVICE_TO_DEVICE);
        set_bytes(context, set.data, 201, bytes);
      });
    });
    section.check(std::format("copy {} bytes of pageable memory", bytes), [&] {
      Arena& arena = target.fresh_arena();
      const Tensor tensor = arena.tensor(ANYNPU_UINT8, {bytes}, Layout::kOffset);
      const std::vector<uint8_t> sent(values.begin(), values.end());
      std::vector<uint8_t> received(bytes);
      arena.expect(tensor, {values});
      arena.run([&] {
        copy_bytes(context, tensor.data, sent.data(), bytes, ANYNPU_HOST_TO_DEVICE);
        copy_bytes(context, received.data(), tensor.data, bytes, ANYNPU_DEVICE_TO_HOST);
      });
      require(received == sent, "the bytes came back changed");
    });
  }
}

void check_streams(Section& section, Target& target) {
  const Context& context = target.context;
  const Plugin& plugin = *context.plugin;
  section.check("an event that was never recorded", [&] {
    const Event event(plugin, context.device);
    require(event.done(), "it is not done");
    event.block(context.stream);
    event.synchronize();
    synchronize(context);
  });
  section.check("an event orders two streams, and can be recorded again", [&] {
    constexpr int64_t kBytes = 1 << 16;
    const Stream other(plugin, context.device, true);
    Event event(plugin, context.device);
    Arena& arena = target.fresh_arena();
    const Tensor first = arena.tensor(ANYNPU_UINT8, {kBytes});
    const Tensor second = arena.tensor(ANYNPU_UINT8, {kBytes});
    arena.expect(first, {Values(kBytes, 2)});
    arena.expect(second, {Values(kBytes, 1)});
    arena.run([&] {
      set_bytes(context, first.data, 1, kBytes);
      event.record(context.stream);
      event.block(other.handle());
      copy_bytes(other.context(), second.data, first.data, kBytes, ANYNPU_DEVICE_TO_DEVICE);
      event.record(other.handle());
      event.block(context.stream);
      set_bytes(context, first.data, 2, kBytes);
    });
    require(event.done() && is_idle(context), "finished work counts as pending");
  });
  section.check("events measure time", [&] {
    Event start(plugin, context.device, true);
    Event end(plugin, context.device, true);
    start.record(context.stream);
    start.synchronize();
    std::this_thread::sleep_for(Milliseconds(20));
    end.record(context.stream);
    plugin.check(plugin.runtime.device_synchronize());
    require(end.done(), "the event is pending after the device was synchronized");
    const float elapsed = start.elapsed_ms(end);
    require(elapsed >= 15 && elapsed < 150'000, "20 ms measured as {} ms", elapsed);
  });
}

}  // namespace

void check_runtime(Section& section, Target& target) {
  check_devices(section, target.context);
  check_memory(section, target);
  check_streams(section, target);
}

}  // namespace anynpu::conformance
