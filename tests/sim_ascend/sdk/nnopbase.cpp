// Descriptors and executors: libnnopbase.so.
#include <cstring>
#include <map>

#include "sim_ascend/sdk/aclnn.h"

namespace sim::cann {
namespace {

constexpr int kFormatNd = 2;
constexpr uint64_t kWorkspaceBytes = 1000;

struct Executor {
  std::string op;
  Launch launch;
  uint64_t workspace_bytes;
};

template <typename T>
Handles<T>& handles(const char* kind) {
  static auto* const instance = new Handles<T>(kind);
  return *instance;
}
Handles<View>& views() { return handles<View>("aclTensor"); }
Handles<Number>& numbers() { return handles<Number>("aclScalar"); }
Handles<Dims>& int_arrays() { return handles<Dims>("aclIntArray"); }
Handles<Executor>& executors() { return handles<Executor>("aclOpExecutor"); }

int aclnn_code(Fault fault) {
  switch (fault) {
    case Fault::kNullPointer:
      return 161001;
    case Fault::kNoCurrentDevice:
    case Fault::kWrongDevice:
    case Fault::kUnsupported:
      return 361001;
    default:
      return 161002;
  }
}

// For the functions that fail by returning null.
template <typename Body>
void* create(std::string_view name, const Body& body) {
  void* handle = nullptr;
  call(name, aclnn_code, [&] { handle = body(); });
  return handle;
}

// On hardware a second destroy corrupts the heap, whatever becomes of the status.
template <typename T>
int destroy(std::string_view name, Handles<T>& from, const void* handle) {
  return call(name, aclnn_code, [&] {
    try {
      from.remove(handle);
    } catch (const Failure& failure) {
      flag(std::format("{}: {}", name, failure.what()));
      throw;
    }
  });
}

bool has_plain_strides(const Dims& shape, const Dims& strides) {
  const Dims plain = contiguous_strides(shape);
  for (size_t d = 0; d < shape.size(); ++d) {
    if (shape[d] > 1 && strides[d] != plain[d]) return false;
  }
  return true;
}

}  // namespace

bool View::is_contiguous() const { return has_plain_strides(shape, strides); }

bool View::is_transposed() const {
  return shape.size() == 2 && has_plain_strides({shape[1], shape[0]}, {strides[1], strides[0]});
}

View view(const void* handle) { return *views().get(handle); }
std::optional<View> optional_view(const void* handle) {
  return handle != nullptr ? std::optional(view(handle)) : std::nullopt;
}
Number number(const void* handle) { return *numbers().get(handle); }
Dims int_array(const void* handle) { return *int_arrays().get(handle); }

Type acl_type(int64_t code) {
  static const auto* const types = new std::map<int64_t, Type>{
      {0, Type::kFloat32},     {1, Type::kFloat16},     {2, Type::kInt8},
      {3, Type::kInt32},       {4, Type::kUInt8},       {6, Type::kInt16},
      {7, Type::kUInt16},      {8, Type::kUInt32},      {9, Type::kInt64},
      {10, Type::kUInt64},     {11, Type::kFloat64},    {12, Type::kBool},
      {27, Type::kBFloat16},   {35, Type::kFloat8E5M2}, {36, Type::kFloat8E4M3},
      {37, Type::kFloat8E8M0}, {40, Type::kFloat4E2M1}};
  require(types->contains(code), "unknown data type");
  return types->at(code);
}

void require_general(Type type) {
  if (type > Type::kFloat64 || is_among(type, {Type::kUInt16, Type::kUInt32, Type::kUInt64}) ||
      (type == Type::kBFloat16 && chip() == Chip::k910)) {
    refuse(Fault::kInvalidArgument, "the operator has no {} on this chip", name_of(type));
  }
}

void require_safe_output(const Tensor& output, const Tensor& input, bool may_be_input) {
  for (size_t d = 0; d < output.shape.size(); ++d) {
    require(output.shape[d] <= 1 || output.strides[d] != 0, "the output overlaps itself");
  }
  const bool is_input = output.buffer.is(input.buffer) && output.strides == input.strides;
  // Views with gaps may interleave.
  const bool are_dense = has_plain_strides(output.shape, output.strides) &&
                         has_plain_strides(input.shape, input.strides);
  require(!are_dense || !output.buffer.overlaps(input.buffer) || (may_be_input && is_input),
          "the output overlaps an input");
}

int plan(const std::string& op, uint64_t* workspace_bytes, void** executor,
         const std::function<Launch()>& body) {
  return call(std::format("aclnn{}GetWorkspaceSize", op), aclnn_code, [&] {
    required_context();
    at(workspace_bytes) = op.starts_with("Inplace") ? 0 : kWorkspaceBytes;
    at(executor) = executors().add(std::make_shared<Executor>(op, body(), *workspace_bytes));
  });
}

int launch(const std::string& op, void* workspace, uint64_t bytes, void* executor, void* handle) {
  // The executor is gone after this call, however it ends.
  std::shared_ptr<Executor> planned;
  try {
    planned = executors().remove(executor);
  } catch (const Failure& failure) {
    flag(std::format("aclnn{}: {}", op, failure.what()));
  }
  return call("aclnn" + op, aclnn_code, [&] {
    require(planned && planned->op == op, "the executor is not one of this operator");
    require(bytes >= planned->workspace_bytes, "the workspace is too small");
    const Buffer scratch = device_buffer(workspace, planned->workspace_bytes);
    const auto stream = current_stream(handle);
    planned->launch(*stream);
    if (scratch.size != 0)
      stream->enqueue([scratch] { std::memset(scratch.data, 0xFF, scratch.size); });
    dump_arguments(op);
  });
}

extern "C" {

void* aclCreateTensor(const int64_t* shape, uint64_t dims, int code, const int64_t* strides,
                      int64_t offset, int format, const int64_t* storage, uint64_t storage_dims,
                      void* data) {
  return create("aclCreateTensor", [&] {
    require(dims <= 8 && format == kFormatNd && offset >= 0, "expected an ND view of up to 8 dims");
    require(reinterpret_cast<uintptr_t>(data) % 32 == 0, "the data is not aligned to 32 bytes");
    const Type type = acl_type(code);
    const View result{.data = static_cast<std::byte*>(data) + bytes_of(type, offset),
                      .type = type,
                      .shape = {shape, shape + dims},
                      .strides = {strides, strides + dims}};
    int64_t last = offset;
    for (size_t d = 0; d < dims; ++d) last += (shape[d] - 1) * strides[d];
    require(count_of(result.shape) == 0 || last < count_of({storage, storage + storage_dims}),
            "the view leaves its storage");
    return views().add(std::make_shared<View>(result));
  });
}

void* aclCreateScalar(void* value, int code) {
  return create("aclCreateScalar", [&] {
    Number result{.type = acl_type(code), .bytes = {}};
    std::memcpy(result.bytes.data(), &at(static_cast<char*>(value)), bytes_of(result.type));
    return numbers().add(std::make_shared<Number>(result));
  });
}

void* aclCreateIntArray(const int64_t* values, uint64_t count) {
  return create("aclCreateIntArray", [&] {
    return int_arrays().add(std::make_shared<Dims>(&at(values), values + count));
  });
}

int aclDestroyIntArray(const void* handle) {
  return destroy("aclDestroyIntArray", int_arrays(), handle);
}
int aclDestroyTensor(const void* handle) { return destroy("aclDestroyTensor", views(), handle); }
int aclDestroyScalar(const void* handle) { return destroy("aclDestroyScalar", numbers(), handle); }
int aclDestroyAclOpExecutor(void* handle) {
  return destroy("aclDestroyAclOpExecutor", executors(), handle);
}

}  // extern "C"
}  // namespace sim::cann
