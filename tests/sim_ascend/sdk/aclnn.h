// Descriptors and the two phases of an aclnn operator.
#pragma once

#include <array>
#include <optional>

#include "sim_ascend/sdk/state.h"

namespace sim::cann {

// What an aclTensor describes. Its memory is checked when an operator is launched.
struct View {
  const std::byte* data;
  Type type;
  Dims shape;
  Dims strides;

  [[nodiscard]] Tensor tensor() const { return Tensor::on_device(data, type, shape, strides); }
  [[nodiscard]] bool is_contiguous() const;
  [[nodiscard]] bool is_transposed() const;
};

struct Number {
  Type type;
  std::array<std::byte, 8> bytes;

  [[nodiscard]] double value() const { return decode(type, bytes.data()); }
};

View view(const void* handle);
std::optional<View> optional_view(const void* handle);
Number number(const void* handle);
Dims int_array(const void* handle);
Type acl_type(int64_t code);

// Refuses a type that the general operators lack on this chip.
void require_general(Type type);
// Refuses an output that overlaps itself, or that overlaps the input without being it.
void require_safe_output(const Tensor& output, const Tensor& input, bool may_be_input);

// The second phase, which checks memory and queues the work.
using Launch = std::function<void(AclStream&)>;

int plan(const std::string& op, uint64_t* workspace_bytes, void** executor,
         const std::function<Launch()>& body);
int launch(const std::string& op, void* workspace, uint64_t bytes, void* executor, void* stream);

}  // namespace sim::cann

// Defines the second phase of an operator.
#define SIM_ACLNN_LAUNCH(op)                                                     \
  int aclnn##op(void* workspace, uint64_t bytes, void* executor, void* stream) { \
    return launch(#op, workspace, bytes, executor, stream);                      \
  }
