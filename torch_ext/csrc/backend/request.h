// One call of a collective, in tensors, and how it runs on core's Group.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/SmallVector.h>

#include <vector>

#include "anynpu/group.h"

namespace anynpu::torch_ext {

// What a collective reads, or what it writes: nothing, one part, or one part for each rank.
struct TensorParts {
  c10::SmallVector<at::Tensor, 1> tensors;
  // If not empty, the only tensor is cut into parts of so many elements.
  c10::SmallVector<int64_t, 8> counts;
};

// One collective's tensors. A tensor that is on both sides is updated in place. A broadcast's root
// has only `send`.
struct CollectiveTensors {
  TensorParts send;
  TensorParts recv;
};

// A call whose arguments have been checked.
struct CollectiveRequest {
  anynpu_collective_kind kind;
  anynpu_reduce_op reduce = ANYNPU_SUM;
  double factor = 1;
  int root = 0;
  Milliseconds timeout{0};
  c10::SmallVector<CollectiveTensors, 1> collectives;  // several for a coalesced call

  [[nodiscard]] std::vector<at::Tensor> inputs() const;
  [[nodiscard]] std::vector<at::Tensor> results() const;
};

// The error's message, without the backtrace that torch's own exceptions carry.
const char* text_of(const std::exception& error);

// The device's context, with the timeout of a call into a group.
Context context_for_call(c10::Device device, Milliseconds timeout);

// Tensors of any layout go through dense copies, made on the current stream.
void run_request(const CollectiveRequest& request, Group& group, c10::Device device,
                 bool on_worker = false);

// A send or receive whose buffer is ready for the group.
class TensorMessage {
 public:
  TensorMessage(const at::Tensor& tensor, bool is_send, int peer, int tag);

  [[nodiscard]] const at::Tensor& tensor() const { return tensor_; }
  [[nodiscard]] const Message& message() const { return message_; }
  // Moves what has arrived from a dense copy to the tensor. Returns whether there was one.
  bool deliver() const;

 private:
  at::Tensor tensor_;
  at::Tensor copy_;
  Message message_;
};

}  // namespace anynpu::torch_ext
