// What CANN 9 adds to the runtime.
#include <cstdio>
#include <deque>
#include <thread>

#include "sim_ascend/sdk/state.h"

namespace sim::cann {
namespace {

// Each wait takes one record, which may be queued later.
struct Notify {
  std::optional<Mark> take_record() {
    const std::scoped_lock lock(mutex);
    if (records.empty()) return std::nullopt;
    Mark first = records.front();
    records.pop_front();
    return first;
  }

  std::mutex mutex;
  std::deque<Mark> records;
  std::atomic<bool> is_set = false;
};

Handles<Notify>& notifies() {
  static auto* const instance = new Handles<Notify>("notify");
  return *instance;
}

}  // namespace

extern "C" {

int aclrtCreateNotify(void** handle, uint64_t flag) {
  return call("aclrtCreateNotify", runtime_code, [&] {
    required_context();
    require(flag == 0, "a notify for the device alone can't be used by the host");
    at(handle) = notifies().add(std::make_shared<Notify>());
  });
}

int aclrtDestroyNotify(void* handle) {
  return call("aclrtDestroyNotify", runtime_code, [&] { notifies().remove(handle); });
}

int aclrtRecordNotify(void* handle, void* stream) {
  return call("aclrtRecordNotify", runtime_code, [&] {
    const auto notify = notifies().get(handle);
    const Mark mark = current_stream(stream)->enqueue([notify] {
      if (notify->is_set.exchange(true)) flag("a notify was recorded twice before a wait");
    });
    const std::scoped_lock lock(notify->mutex);
    notify->records.push_back(mark);
  });
}

int aclrtWaitAndResetNotify(void* handle, void* stream_handle, uint32_t timeout) {
  return call("aclrtWaitAndResetNotify", runtime_code, [&] {
    require(timeout == 0, "only a wait without a timeout is simulated");
    const auto stream = current_stream(stream_handle);
    stream->queue.wait_for_room();
    stream->enqueue(
        [notify = notifies().get(handle), aborts = stream->aborts,
         before = stream->aborts->load()] {
          std::optional<Mark> record;
          while (*aborts == before && !(record && notify->is_set.exchange(false))) {
            if (!record) record = notify->take_record();
            if (record) static_cast<void>(record->reached());  // so that it is not held back
            std::this_thread::sleep_for(std::chrono::microseconds(50));
          }
        },
        {.meets_peers = true});
  });
}

int aclsysGetVersionStr(char* package, char* version) {
  return call("aclsysGetVersionStr", runtime_code, [&] {
    require(std::string_view(&at(package)) == "runtime", "no such package");
    std::snprintf(&at(version), 128, "9.1.0 (simulated)");
  });
}

int aclFinalizeReference(uint64_t* left) {
  return call("aclFinalizeReference", runtime_code, [&] {
    require(init_count > 0, "ACL is not initialised");
    at(left) = --init_count;
  });
}

}  // extern "C"
}  // namespace sim::cann
