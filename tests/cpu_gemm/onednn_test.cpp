// Which products the cpu plugin gives to oneDNN, when oneDNN names its kernels as it does on a CPU
// with 512-bit SVE (src/cpu/aarch64/matmul/brgemm_matmul.cpp in its source).
#include <dlfcn.h>
#include <gmock/gmock.h>
#include <oneapi/dnnl/dnnl.h>

#include <vector>

#include "anynpu/ops.h"
#include "anynpu/registry.h"

namespace {

int executions = 0;

template <typename Function>
Function* original(const char* name) {
  return reinterpret_cast<Function*>(dlsym(RTLD_NEXT, name));
}

bool has_dense_rows(const_dnnl_primitive_desc_t planned, dnnl_query_t operand) {
  const auto* memory = dnnl_primitive_desc_query_md(planned, operand, 0);
  const dnnl_dims_t* dims = nullptr;
  const dnnl_dims_t* strides = nullptr;
  dnnl_memory_desc_query(memory, dnnl_query_dims, static_cast<void*>(&dims));
  dnnl_memory_desc_query(memory, dnnl_query_strides, static_cast<void*>(&strides));
  return (*strides)[0] == (*dims)[1] && (*strides)[1] == 1;
}

}  // namespace

dnnl_status_t dnnl_primitive_desc_query(const_dnnl_primitive_desc_t primitive_desc,
                                        dnnl_query_t what, int index, void* result) {
  if (what != dnnl_query_impl_info_str) {
    return original<decltype(dnnl_primitive_desc_query)>(__func__)(primitive_desc, what, index,
                                                                   result);
  }
  const bool is_dense = has_dense_rows(primitive_desc, dnnl_query_src_md) &&
                        has_dense_rows(primitive_desc, dnnl_query_weights_md);
  *static_cast<const char**>(result) = is_dense ? "brg:sve_512" : "gemm:jit:f32";
  return dnnl_success;
}

dnnl_status_t dnnl_primitive_execute(const_dnnl_primitive_t primitive, dnnl_stream_t stream,
                                     int nargs, const dnnl_exec_arg_t* args) {
  ++executions;
  return original<decltype(dnnl_primitive_execute)>(__func__)(primitive, stream, nargs, args);
}

namespace anynpu {
namespace {

TEST(OneDnn, TakesOnlyTheLayoutsForWhichItHasAFastKernel) {
  constexpr int64_t kSide = 192;
  const std::array<int64_t, 2> layouts[] = {{kSide, 1}, {1, kSide}, {kSide + 8, 1}};
  std::vector<float> ones(kSide * (kSide + 8), 1);
  for (const auto& x_strides : layouts) {
    for (const auto& w_strides : layouts) {
      SCOPED_TRACE(std::format("strides {} and {}", join(x_strides), join(w_strides)));
      std::vector<float> result(kSide * kSide);
      const Tensor square = contiguous_tensor(ones.data(), ANYNPU_FLOAT32, {kSide, kSide});
      const Tensor y = contiguous_tensor(result.data(), ANYNPU_FLOAT32, {kSide, kSide});
      std::array inputs{square, square};
      std::ranges::copy(x_strides, inputs[0].strides);
      std::ranges::copy(w_strides, inputs[1].strides);
      executions = 0;
      run(make_op(ANYNPU_OP_MATMUL, inputs, {&y, 1}), {.plugin = &host_plugin(), .threads = 1});
      EXPECT_EQ(executions, x_strides == layouts[0] && w_strides == layouts[0] ? 1 : 0);
      EXPECT_THAT(result, testing::Each(static_cast<float>(kSide)));
    }
  }
}

}  // namespace
}  // namespace anynpu
