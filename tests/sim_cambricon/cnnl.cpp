// libcnnl.so
#include <algorithm>
#include <array>
#include <climits>
#include <map>

#include "sim_cambricon/neuware.h"
#include "sim_engine/norm.h"

namespace {

using sim::at;
using sim::Dims;
using sim::Fault;
using sim::require;
using sim::Tensor;
using sim::Type;

enum Code : int {
  kSuccess = 0,
  kNotInitialised = 1,
  kAllocFailed = 2,
  kBadParameter = 3,
  kInternal = 4,
  kArchMismatch = 5,
  kExecutionFailed = 6,
  kNotSupported = 7,
};

enum Attribute : int { kComputeType = 0, kTransA = 3, kTransB = 4, kAllowTf32 = 10, kUseBeta = 11 };
constexpr int kLayoutArray = 4;
constexpr int kFloatCode = 2;
constexpr int kHalfToFloatWithInfinity = 129;
constexpr size_t kWorkspaceBytes = 192;  // every kernel that may ask for some does

struct Handle {
  int device;
  void* queue = nullptr;
};

struct Layout {
  Type type;
  Dims shape;
  Dims strides;
};

using Attributes = std::map<int, int32_t>;
// What a heuristic or an algorithm was chosen for.
using Problem = std::optional<std::tuple<Attributes, Dims, Dims>>;

auto& handles = *new sim::Handles<Handle>("cnnl_handle");
auto& tensors = *new sim::Handles<std::optional<Layout>>("tensor_descriptor");
auto& additions = *new sim::Handles<std::optional<Type>>("op_tensor_descriptor");
auto& matmuls = *new sim::Handles<Attributes>("matmul_descriptor");
auto& norms = *new sim::Handles<int>("norm_descriptor");
auto& heuristics = *new sim::Handles<Problem>("matmul_heuristic");
auto& algorithms = *new sim::Handles<Problem>("matmul_algorithm");

int code_of(Fault fault) { return fault == Fault::kUnsupported ? kNotSupported : kBadParameter; }

template <typename Body>
int api(std::string_view name, const Body& body) {
  neuware::device();
  return sim::call(name, code_of, body);
}

template <typename T>
int create(std::string_view name, sim::Handles<T>& kind, void** handle, T value = {}) {
  return api(name, [&] {
    void*& result = at(handle);
    result = kind.add(std::make_shared<T>(std::move(value)));
  });
}

template <typename T>
int destroy(std::string_view name, sim::Handles<T>& kind, void* handle) {
  return api(name, [&] { kind.remove(handle); });
}

bool is_renumbered(std::string_view value) {
  return sim::text_setting("cnnl_renumber", "") == value;
}

bool is_mlu300() { return neuware::chip().major == 3; }

Type type_of(int code) {
  static const auto& types = *new std::map<int, Type>{
      {1, Type::kFloat16},  {2, Type::kFloat32},  {3, Type::kInt8}, {4, Type::kInt16},
      {6, Type::kInt32},    {7, Type::kUInt8},    {8, Type::kBool}, {9, Type::kInt64},
      {14, Type::kFloat64}, {17, Type::kBFloat16}};
  require(types.contains(code), "unknown data type");
  return types.at(code);
}

Layout layout_of(const void* descriptor) {
  const auto layout = tensors.get(descriptor);
  require(layout->has_value(), "a tensor descriptor was never set");
  return **layout;
}

Tensor strided(const void* descriptor, const void* data) {
  const Layout layout = layout_of(descriptor);
  return Tensor::on_device(data, layout.type, layout.shape, layout.strides);
}

// An operand of arithmetic.
Tensor dense(const void* descriptor, const void* data) {
  Tensor tensor = strided(descriptor, data);
  require(tensor.strides == sim::contiguous_strides(tensor.shape), "this kernel takes no strides");
  require(tensor.type == Type::kFloat16 || tensor.type == Type::kFloat32 ||
              tensor.type == Type::kInt32 ||
              (tensor.type == Type::kBFloat16 && neuware::chip().bfloat16_and_tf32),
          "no arithmetic in this type", Fault::kUnsupported);
  return tensor;
}

void require_elementwise(const Tensor& a, const Tensor& b, const Tensor& out) {
  require(sim::broadcast_shape(a.shape, b.shape) == out.shape, "the output has the wrong shape");
  for (const Tensor* input : {&a, &b}) {
    require(input->buffer.is(out.buffer) || !input->buffer.overlaps(out.buffer),
            "an input overlaps the output");
  }
}

std::shared_ptr<Handle> handle_of(const void* handle) {
  auto found = handles.get(handle);
  sim::require_current(found->device, "the handle");
  return found;
}

// Kernels scribble on their workspace.
template <typename Work>
void launch(const void* handle, void* workspace, size_t bytes, const Work& work,
            sim::Cost cost = {}) {
  require(bytes >= kWorkspaceBytes, "the workspace is too small");
  neuware::queue_of(handle_of(handle)->queue)
      ->enqueue(
          [scratch = sim::device_buffer(workspace, bytes), work] {
            std::fill_n(scratch.data, scratch.size, std::byte{0xEE});
            work();
          },
          cost);
}

int workspace_size(std::string_view name, const void* handle,
                   std::initializer_list<const void*> descriptors, size_t* bytes) {
  return api(name, [&] {
    handle_of(handle);
    for (const void* descriptor : descriptors) layout_of(descriptor);
    at(bytes) = kWorkspaceBytes;
  });
}

void extremum(sim::Reduce op, const void* handle, const Tensor& a, const Tensor& b,
              const Tensor& out, void* workspace, size_t bytes) {
  require(a.type == out.type && b.type == out.type, "the types differ");
  require_elementwise(a, b, out);
  launch(handle, workspace, bytes, [=] { sim::binary({.op = op}, a, b, out); });
}

// The output has the type of one input, and the other may be float32 beside a half type.
void require_addable(Type a, Type b, Type out, Type compute) {
  require(compute == (out == Type::kInt32 ? out : Type::kFloat32), "wrong compute type");
  if (a == out && b == out) return;
  const bool mixed =
      (a == Type::kFloat32 && sim::is_half(b)) || (sim::is_half(a) && b == Type::kFloat32);
  require(mixed && (out == a || out == b) && sim::number_setting("cnnl_mixed", 1) != 0,
          "no addition of these types");
}

// torch_mlu needs a special cast to keep infinity on the MLU300. No other kernel is trusted to.
Tensor as_operand(const Tensor& input, Type out) {
  if (!is_mlu300() || input.type != Type::kFloat16 || out != Type::kFloat32) return input;
  std::vector<double> values = sim::read(input);
  for (double& value : values) value = std::clamp(value, -65504.0, 65504.0);
  Tensor finite = Tensor::scratch(out, input.shape);
  sim::write(values, finite);
  return finite;
}

Problem problem_of(const void* matmul, const void* a, const void* b) {
  return std::tuple(*matmuls.get(matmul), layout_of(a).shape, layout_of(b).shape);
}

// Without a float32 compute type, a half output is also the accumulator.
void multiply_in_half(const sim::Matmul& how, const Tensor& a, const Tensor& b, const Tensor& out) {
  sim::Matmul step = how;
  for (int64_t k = 0; k < a.shape[1]; ++k) {
    const auto term = [k](Tensor matrix, size_t dim) {
      matrix.buffer.data += sim::bytes_of(matrix.type, k * matrix.strides[dim]);
      matrix.shape[dim] = 1;
      return matrix;
    };
    sim::matmul(step, term(a, 1), term(b, 0), out);
    step = {.alpha = how.alpha, .addend = out};
  }
}

void require_norm(int axis, const Tensor& x, const Tensor& weight, const Tensor& saved,
                  std::initializer_list<Tensor> like_x) {
  require(x.shape.size() == 2 && axis == 1, "the simulator normalises the rows of a matrix");
  require(!sim::is_integer(x.type) && weight.type == x.type && weight.shape == Dims{x.shape[1]},
          "the weight does not fit");
  require(saved.type == Type::kFloat32 && saved.shape == Dims{x.shape[0]}, "`saved` does not fit");
  for (const Tensor& t : like_x) require(t.type == x.type && t.shape == x.shape, "not like x");
}

// Turns the inverse of the root mean square into what the library saves, and back.
void convert_saved(const Tensor& from, const Tensor& to, bool saves_rms) {
  std::vector<double> values = sim::read(from);
  for (double& value : values) value = saves_rms ? 1 / value : value;
  sim::write(values, to);
}

void norm_forward(void* handle, int axis, const Tensor& x, const Tensor& weight, const void* bias,
                  float eps, void* workspace, size_t bytes, const Tensor& y, const Tensor& saved) {
  require(bias == nullptr, "a bias is not simulated", Fault::kUnsupported);
  require_norm(axis, x, weight, saved, {y});
  launch(handle, workspace, bytes, [=, saves_rms = sim::number_setting("cnnl_saves_rms", 0) != 0] {
    sim::rms_norm(x, weight, eps, y, saved);
    convert_saved(saved, saved, saves_rms);
  });
}

void norm_backward(void* handle, int axis, const Tensor& x, const Tensor& dy, const Tensor& weight,
                   const Tensor& saved, void* workspace, size_t bytes, const Tensor& dx,
                   const Tensor& dweight, const void* dbias) {
  require(dbias == nullptr, "a bias is not simulated", Fault::kUnsupported);
  require_norm(axis, x, weight, saved, {dy, dx});
  require(dweight.type == weight.type && dweight.shape == weight.shape, "not like the weight");
  launch(handle, workspace, bytes, [=, saves_rms = sim::number_setting("cnnl_saves_rms", 0) != 0] {
    const Tensor rstd = Tensor::scratch(saved.type, saved.shape);
    convert_saved(saved, rstd, saves_rms);
    sim::rms_norm_grad(dy, x, rstd, weight, dx, dweight);
  });
}

Attributes default_attributes() {
  return {{kComputeType, 0}, {kTransA, 0}, {kTransB, 0}, {kAllowTf32, 1}, {kUseBeta, 0}};
}

}  // namespace

extern "C" {

void cnnlGetLibVersion(int* major, int* minor, int* patch) {
  const bool is_new = neuware::toolkit() == 4;
  neuware::write_version(major, minor, patch, is_new ? 2 : 1, is_new ? 2 : 21);
}

const char* cnnlGetErrorString(int code) {
  constexpr std::array kTexts{"CNNL_STATUS_SUCCESS",          "CNNL_STATUS_NOT_INITIALIZED",
                              "CNNL_STATUS_ALLOC_FAILED",     "CNNL_STATUS_BAD_PARAM",
                              "CNNL_STATUS_INTERNAL_ERROR",   "CNNL_STATUS_ARCH_MISMATCH",
                              "CNNL_STATUS_EXECUTION_FAILED", "CNNL_STATUS_NOT_SUPPORTED"};
  return code >= 0 && code < std::ssize(kTexts) ? kTexts.at(code) : nullptr;
}

int cnnlCreate(void** handle) { return create(__func__, handles, handle, {neuware::device()}); }
int cnnlDestroy(void* handle) { return destroy(__func__, handles, handle); }

int cnnlSetQueue(void* handle, void* queue) {
  return api(__func__, [&] {
    neuware::queue_of(queue);
    handle_of(handle)->queue = queue;
  });
}

int cnnlCreateTensorDescriptor(void** descriptor) { return create(__func__, tensors, descriptor); }
int cnnlDestroyTensorDescriptor(void* descriptor) { return destroy(__func__, tensors, descriptor); }

int cnnlSetTensorDescriptorEx_v2(void* descriptor, int layout, int type, int dims,
                                 const int64_t* shape, const int64_t* strides) {
  return api(__func__, [&] {
    require(layout == kLayoutArray, "these kernels take the array layout");
    require(dims >= 1 && dims <= 8, "a tensor has 1 to 8 dims");
    require(shape != nullptr && strides != nullptr, "the shape or the strides are null");
    require(std::all_of(shape, shape + dims, [](int64_t n) { return n > 0; }), "a dim is empty");
    *tensors.get(descriptor) = {type_of(type), {shape, shape + dims}, {strides, strides + dims}};
  });
}

int cnnlGetCopyWorkspaceSize(void* handle, void* from, void* to, size_t* bytes) {
  return workspace_size(__func__, handle, {from, to}, bytes);
}

int cnnlCopy_v2(void* handle, void* from_layout, const void* from_data, void* to_layout,
                void* to_data, void* workspace, size_t bytes) {
  return api(__func__, [&] {
    const Tensor from = strided(from_layout, from_data);
    const Tensor to = strided(to_layout, to_data);
    require(from.type == to.type && from.shape == to.shape, "the types or shapes differ");
    const size_t span = std::max(from.buffer.size, to.buffer.size) / sim::bytes_of(to.type);
    const bool has_strides =
        from.strides != to.strides || to.strides != sim::contiguous_strides(to.shape);
    require(!is_mlu300() || !has_strides || span <= INT_MAX, "a strided tensor spans too much");
    launch(handle, workspace, bytes, [=] { sim::copy(from, to); });
  });
}

int cnnlCastDataType(void* handle, void* from_layout, const void* from_data, int cast,
                     void* to_layout, void* to_data) {
  return api(__func__, [&] {
    const Tensor from = dense(from_layout, from_data);
    const Tensor to = dense(to_layout, to_data);
    require(cast == kHalfToFloatWithInfinity && !is_renumbered("cast"),
            "only the value of one cast is known");
    require(from.type == Type::kFloat16 && to.type == Type::kFloat32 && from.shape == to.shape,
            "the tensors do not fit the cast");
    neuware::queue_of(handle_of(handle)->queue)->enqueue([=] { sim::copy(from, to); });
  });
}

int cnnlCreateOpTensorDescriptor(void** descriptor) {
  return create(__func__, additions, descriptor);
}
int cnnlDestroyOpTensorDescriptor(void* descriptor) {
  return destroy(__func__, additions, descriptor);
}

int cnnlSetOpTensorDescriptor(void* descriptor, int op, int compute_type, int nan) {
  return api(__func__, [&] {
    require(op == 0, "only the value of ADD is known");
    require(nan == 0 || nan == 1, "unknown NaN mode");
    *additions.get(descriptor) = type_of(compute_type);
  });
}

int cnnlGetOpTensorWorkspaceSize(void* handle, void* a, void* b, void* c, size_t* bytes) {
  return workspace_size(__func__, handle, {a, b, c}, bytes);
}

int cnnlOpTensor(void* handle, void* descriptor, const void* alpha1, void* a_layout,
                 const void* a_data, const void* alpha2, void* b_layout, const void* b_data,
                 void* workspace, size_t bytes, const void* beta, void* c_layout, void* c_data) {
  return api(__func__, [&] {
    const Tensor a = dense(a_layout, a_data);
    const Tensor b = dense(b_layout, b_data);
    const Tensor c = dense(c_layout, c_data);
    const std::optional<Type> compute = *additions.get(descriptor);
    require(compute.has_value(), "the op descriptor was never set");
    require_addable(a.type, b.type, c.type, *compute);
    require_elementwise(a, b, c);
    require(sim::decode(*compute, beta) == 0, "beta is not simulated", Fault::kUnsupported);
    const sim::Binary how{.op = is_renumbered("add") ? sim::Reduce::kProduct : sim::Reduce::kSum,
                          .alpha = sim::decode(*compute, alpha1),
                          .beta = sim::decode(*compute, alpha2)};
    launch(handle, workspace, bytes,
           [=] { sim::binary(how, as_operand(a, c.type), as_operand(b, c.type), c); });
  });
}

int cnnlGetMaximumWorkspaceSize(void* handle, void* out, size_t* bytes) {
  return workspace_size(__func__, handle, {out}, bytes);
}

int cnnlGetMinimumWorkspaceSize(void* handle, void* out, size_t* bytes) {
  return workspace_size(__func__, handle, {out}, bytes);
}

int cnnlMaximum(void* handle, void* a_layout, const void* a, void* b_layout, const void* b,
                void* c_layout, void* c, void* workspace, size_t bytes) {
  return api(__func__, [&] {
    extremum(sim::Reduce::kMax, handle, dense(a_layout, a), dense(b_layout, b), dense(c_layout, c),
             workspace, bytes);
  });
}

int cnnlMinimum(void* handle, void* a_layout, const void* a, void* b_layout, const void* b,
                void* c_layout, void* c, void* workspace, size_t bytes) {
  return api(__func__, [&] {
    extremum(sim::Reduce::kMin, handle, dense(a_layout, a), dense(b_layout, b), dense(c_layout, c),
             workspace, bytes);
  });
}

int cnnlMulN(void* handle, void* const* layouts, const void* const* data, uint32_t count,
             void* out_layout, void* out_data) {
  return api(__func__, [&] {
    const Tensor out = dense(out_layout, out_data);
    require(count > 0, "there are no inputs");
    require(out.type == Type::kFloat32 || out.type == Type::kFloat16, "no product in this type");
    std::vector<Tensor> inputs;
    for (uint32_t i = 0; i < count; ++i) {
      const Tensor& input = inputs.emplace_back(dense(layouts[i], data[i]));
      require(input.type == out.type && input.shape == out.shape, "the types or shapes differ");
      require(!input.buffer.overlaps(out.buffer), "an input overlaps the output");
    }
    neuware::queue_of(handle_of(handle)->queue)->enqueue([=] {
      sim::copy(inputs[0], out);
      for (uint32_t i = 1; i < count; ++i) {
        sim::binary({.op = sim::Reduce::kProduct}, out, inputs[i], out);
      }
    });
  });
}

int cnnlCreateNormDesc(void** norm) { return create(__func__, norms, norm); }
int cnnlDestroyNormDesc(void* norm) { return destroy(__func__, norms, norm); }

int cnnlGetRmsNormOpWorkspaceSize(void* handle, int /*axis*/, void* x, size_t* bytes) {
  return workspace_size(__func__, handle, {x}, bytes);
}

int cnnlGetRmsNormBackwardWorkspaceSize(void* handle, void* x, int /*axis*/, size_t* bytes) {
  return workspace_size(__func__, handle, {x}, bytes);
}

int cnnlRmsNormForward(void* handle, int axis, void* x_layout, const void* x, void* w_layout,
                       const void* w, const void* bias, float eps, void* workspace, size_t bytes,
                       void* y_layout, void* y, void* saved_layout, void* saved) {
  return api(__func__, [&] {
    norm_forward(handle, axis, dense(x_layout, x), dense(w_layout, w), bias, eps, workspace, bytes,
                 dense(y_layout, y), dense(saved_layout, saved));
  });
}

int cnnlRmsNormForward_v2(void* handle, int axis, float eps, void* norm, void* x_layout,
                          const void* x, void* w_layout, const void* w, const void* bias,
                          void* workspace, size_t bytes, void* y_layout, void* y,
                          void* saved_layout, void* saved) {
  return api(__func__, [&] {
    norms.get(norm);
    norm_forward(handle, axis, dense(x_layout, x), dense(w_layout, w), bias, eps, workspace, bytes,
                 dense(y_layout, y), dense(saved_layout, saved));
  });
}

int cnnlRmsNormBackward(void* handle, int axis, void* x_layout, const void* x, void* dy_layout,
                        const void* dy, void* w_layout, const void* w, void* saved_layout,
                        const void* saved, void* workspace, size_t bytes, void* dx_layout, void* dx,
                        void* dw_layout, void* dw, void* dbias) {
  return api(__func__, [&] {
    norm_backward(handle, axis, dense(x_layout, x), dense(dy_layout, dy), dense(w_layout, w),
                  dense(saved_layout, saved), workspace, bytes, dense(dx_layout, dx),
                  dense(dw_layout, dw), dbias);
  });
}

int cnnlRmsNormBackward_v2(void* handle, int axis, void* norm, void* x_layout, const void* x,
                           void* dy_layout, const void* dy, void* w_layout, const void* w,
                           void* saved_layout, const void* saved, void* workspace, size_t bytes,
                           void* dx_layout, void* dx, void* dw_layout, void* dw, void* dbias) {
  return api(__func__, [&] {
    norms.get(norm);
    norm_backward(handle, axis, dense(x_layout, x), dense(dy_layout, dy), dense(w_layout, w),
                  dense(saved_layout, saved), workspace, bytes, dense(dx_layout, dx),
                  dense(dw_layout, dw), dbias);
  });
}

int cnnlCreateMatMulDescriptor(void** matmul) {
  return create(__func__, matmuls, matmul, default_attributes());
}
int cnnlMatMulDescCreate(void** matmul) {
  return create(__func__, matmuls, matmul, default_attributes());
}
int cnnlDestroyMatMulDescriptor(void* matmul) { return destroy(__func__, matmuls, matmul); }
int cnnlMatMulDescDestroy(void* matmul) { return destroy(__func__, matmuls, matmul); }
int cnnlCreateMatMulAlgo(void** algorithm) { return create(__func__, algorithms, algorithm); }
int cnnlMatMulAlgoCreate(void** algorithm) { return create(__func__, algorithms, algorithm); }
int cnnlDestroyMatMulAlgo(void* algorithm) { return destroy(__func__, algorithms, algorithm); }
int cnnlMatMulAlgoDestroy(void* algorithm) { return destroy(__func__, algorithms, algorithm); }
int cnnlCreateMatMulHeuristicResult(void** result) { return create(__func__, heuristics, result); }
int cnnlDestroyMatMulHeuristicResult(void* result) { return destroy(__func__, heuristics, result); }

int cnnlSetMatMulDescAttr(void* matmul, int attribute, const void* value, size_t bytes) {
  return api(__func__, [&] {
    const auto attributes = matmuls.get(matmul);
    require(attributes->contains(attribute), "unknown attribute");
    require(bytes == sizeof(int32_t), "an attribute has 4 bytes");
    if (attribute == kAllowTf32 && is_renumbered("tf32")) return;
    if (attribute == kUseBeta && is_renumbered("beta")) return;
    attributes->at(attribute) = at(static_cast<const int32_t*>(value));
  });
}

int cnnlGetMatMulAlgoHeuristic(void* handle, void* matmul, void* a, void* b, void* c, void* d,
                               void* preference, int requested, void** results, int* found) {
  return api(__func__, [&] {
    handle_of(handle);
    require(layout_of(c).shape == layout_of(d).shape, "c and d differ in shape");
    require(preference == nullptr && requested == 1, "one algorithm, without preferences");
    *heuristics.get(at(results)) = problem_of(matmul, a, b);
    at(found) = 1;
  });
}

int cnnlGetMatMulHeuristicResult(void* result, void* algorithm, size_t* bytes) {
  return api(__func__, [&] {
    require(heuristics.get(result)->has_value(), "the heuristic was never run");
    *algorithms.get(algorithm) = *heuristics.get(result);
    at(bytes) = kWorkspaceBytes;
  });
}

int cnnlMatMul_v2(void* handle, void* matmul, void* algorithm, const void* alpha, void* a_layout,
                  const void* a_data, void* b_layout, const void* b_data, const void* beta,
                  void* c_layout, void* c_data, void* workspace, size_t bytes, void* d_layout,
                  void* d_data) {
  return api(__func__, [&] {
    require(*algorithms.get(algorithm) == problem_of(matmul, a_layout, b_layout),
            "the algorithm was chosen for another matmul");
    const Attributes attributes = *matmuls.get(matmul);
    const auto matrix = [](const void* layout, const void* data, bool transpose) {
      const Tensor tensor = dense(layout, data);
      require(tensor.shape.size() == 2, "a matrix has two dims");
      return transpose ? tensor.transposed() : tensor;
    };
    const Tensor a = matrix(a_layout, a_data, attributes.at(kTransA) != 0);
    const Tensor b = matrix(b_layout, b_data, attributes.at(kTransB) != 0);
    const Tensor d = matrix(d_layout, d_data, false);
    require(a.shape[1] == b.shape[0] && d.shape == Dims{a.shape[0], b.shape[1]},
            "the shapes do not multiply");
    require(!sim::is_integer(a.type) && a.type == b.type &&
                (d.type == a.type || (d.type == Type::kFloat32 && neuware::toolkit() > 3)),
            "no matmul of these types");
    require(!d.buffer.overlaps(a.buffer) && !d.buffer.overlaps(b.buffer), "d overlaps an input");

    sim::Matmul how{.alpha = sim::decode(Type::kFloat32, alpha),
                    .beta = sim::decode(Type::kFloat32, beta),
                    .ten_bit_inputs = a.type == Type::kFloat32 && attributes.at(kAllowTf32) != 0 &&
                                      neuware::chip().bfloat16_and_tf32};
    if (attributes.at(kUseBeta) != 0) {
      how.addend = matrix(c_layout, c_data, false);
      require(how.addend->shape == d.shape && how.addend->type == d.type, "c is not like d");
    }
    const bool in_half = d.type == Type::kFloat16 && attributes.at(kComputeType) != kFloatCode;
    launch(handle, workspace, bytes,
           [=] { (in_half ? multiply_in_half : sim::matmul)(how, a, b, d); },
           {.flops = sim::matmul_flops(a, d)});
  });
}

}  // extern "C"
