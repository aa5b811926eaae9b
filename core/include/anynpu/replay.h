// Reruns dumped calls on a plugin.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "anynpu/group.h"

namespace anynpu {

struct ReplayTensor {
  std::string dtype;
  std::vector<int64_t> shape;
  std::vector<int64_t> strides;  // as recorded, and so as the plugin gets it
  std::string bytes;             // the elements in row-major order; filled in for an output
};

// One rank's part of a call, with the names that a dump uses.
struct ReplayCall {
  std::string name;
  std::string reduce;
  std::vector<double> scalars;
  std::vector<uint8_t> value;
  int root = 0;
  int chunks = 0;
  std::vector<ReplayTensor> inputs;
  std::vector<ReplayTensor> outputs;
};

// Nothing is dumped while a replayer lives.
class Replayer {
 public:
  explicit Replayer(const Plugin& plugin);
  Replayer(const Replayer&) = delete;
  Replayer& operator=(const Replayer&) = delete;
  ~Replayer();

  // Takes a call's parts in rank order, runs each on a thread, and fills in their outputs.
  void run(std::vector<ReplayCall>& ranks);

 private:
  const Plugin& plugin_;
  std::map<size_t, std::vector<std::shared_ptr<Group>>> groups_by_size_;
};

}  // namespace anynpu
