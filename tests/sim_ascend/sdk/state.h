// What the simulated CANN libraries share. The numbers are written from CANN's documents, apart
// from the plugin's declarations.
//
// ANYNPU_SIM_CHIP is "910", "A2" (the default), "A3", "950" or any other name for the SoC.
#pragma once

#include <algorithm>
#include <atomic>
#include <functional>
#include <initializer_list>
#include <memory>
#include <string>
#include <vector>

#include "sim_engine/communicator.h"
#include "sim_engine/control.h"
#include "sim_engine/stream.h"
#include "sim_engine/tensor.h"

namespace sim::cann {

enum class Chip { k910, kA2, kA3, k950 };

std::string soc_name();
Chip chip();

template <typename T>
bool is_among(T value, std::initializer_list<T> values) {
  return std::ranges::find(values, value) != values.end();
}

// ---- The runtime ----

int runtime_code(Fault fault);

extern std::atomic<int> init_count;

// Lives as long as the process.
struct Context {
  int device = 0;
  bool is_default = false;
  int64_t deterministic = 0;
};

// The calling thread's, or null.
Context*& current_context();
void bind_context(Context* context);
Context& required_context();

// A stream whose work can be dropped.
class AclStream {
 public:
  explicit AclStream(Context* owner) : context(owner), queue(context->device) {}

  Mark enqueue(std::function<void()> work, Cost cost = {});
  // For work that `submit` gives to the communicator.
  void communicate(const std::shared_ptr<Communicator>& comm,
                   const std::function<void(Stream&)>& submit);
  void abort();

  Context* const context;
  Stream queue;
  const std::shared_ptr<std::atomic<int>> aborts = std::make_shared<std::atomic<int>>(0);
  std::atomic<bool> has_failure_mode = false;

 private:
  std::mutex mutex_;
  std::vector<std::pair<std::weak_ptr<Communicator>, Mark>> collectives_;
};

Handles<AclStream>& streams();
// Null is the default stream.
std::shared_ptr<AclStream> any_stream(void* handle);
// The same, but refuses a stream of another context.
std::shared_ptr<AclStream> current_stream(void* handle);
std::shared_ptr<AclStream> new_stream();
std::vector<std::shared_ptr<AclStream>> streams_of(int device);

// ---- HCCL ----

int hccl_code(Fault fault);

struct Comm {
  std::shared_ptr<Communicator> engine;
  std::string name;
};

Handles<Comm>& comms();
void* add_comm(std::shared_ptr<Communicator> engine);
std::shared_ptr<Comm> comm_named(const char* name);

// ---- The argument dump ----

// An empty folder stops it. Returns the previous one.
std::string set_dump_folder(const std::string& folder);
void dump_arguments(const std::string& op);

}  // namespace sim::cann
