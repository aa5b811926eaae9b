// Temporary device memory for work on one stream.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "anynpu/runtime.h"
#include "anynpu/types.h"

namespace anynpu {

// Memory goes back to the caching allocator with the workspace, while work may still be queued on
// the context's stream. Any other stream that used it must be joined to that one first.
class Workspace {
 public:
  explicit Workspace(const Context& context) : context_(context) {}
  Workspace(const Workspace&) = delete;
  Workspace& operator=(const Workspace&) = delete;
  ~Workspace();

  void* allocate(size_t bytes);
  Tensor tensor(anynpu_dtype dtype, std::span<const int64_t> shape);

  // What a plugin's launch is lent; valid while the workspace lives.
  anynpu_call call();

 private:
  Context context_;
  std::vector<void*> blocks_;
};

}  // namespace anynpu
