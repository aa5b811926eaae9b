#include "plugins/cpu/gemm/onednn.h"

#include <hwy/detect_compiler_arch.h>
#include <omp.h>

#include <algorithm>
#include <array>
#include <oneapi/dnnl/dnnl.hpp>
#include <string_view>

#include "anynpu/plugin_support.h"

namespace anynpu::cpu::gemm {
namespace {

// Below this, finding the primitive in oneDNN's cache, which is bounded, costs too much.
constexpr double kLeastProducts = 1 << 22;
constexpr int64_t kLeastExtent = 16;

const dnnl::engine& engine() {
  static const auto* const engine = new dnnl::engine(dnnl::engine::kind::cpu, 0);  // never freed
  return *engine;
}

dnnl::memory::desc describe(const Matrix& m) {
  using enum dnnl::memory::data_type;
  const auto type = m.dtype == ANYNPU_FLOAT32 ? f32 : (m.dtype == ANYNPU_BFLOAT16 ? bf16 : f16);
  return {{m.rows, m.cols}, type, {m.row_stride, m.col_stride}};
}

bool accumulates(const Product& p) { return p.bias.data != nullptr && p.bias.data == p.y.data; }

dnnl::matmul::primitive_desc plan(const Product& p) {
  dnnl::primitive_attr attributes;
  // The environment could otherwise let oneDNN lower float32.
  attributes.set_fpmath_mode(dnnl::fpmath_mode::strict);
  attributes.set_deterministic(true);
  if (accumulates(p)) {
    dnnl::post_ops sum;
    sum.append_sum();
    attributes.set_post_ops(sum);
  }
  const dnnl::memory::desc bias = p.bias.data != nullptr && !accumulates(p)
                                      ? describe(dense_matrix(nullptr, p.bias.dtype, 1, p.y.cols))
                                      : dnnl::memory::desc();
  return {engine(),
          describe(p.x),
          describe(p.w),
          bias,
          describe(p.y),
          attributes,
          /*allow_empty=*/true};
}

std::string_view kernel_of(const dnnl::matmul::primitive_desc& planned) {
  return planned ? planned.impl_info_str() : "";
}

bool beats_our_kernels(std::string_view kernel) {
  return std::ranges::any_of(std::array{"amx", "sve", "acl"}, [&](const char* kind) {
    return kernel.find(kind) != std::string_view::npos;
  });
}

// "gemm:jit" calls oneDNN's own GEMM, which on Arm is its reference code (src/cpu/gemm/gemm.cpp).
bool is_reference(std::string_view kernel) {
  return kernel.starts_with("ref") || (!HWY_ARCH_X86 && kernel.starts_with("gemm:jit"));
}

// Spares a CPU on which oneDNN has nothing to offer the cost of planning each product.
bool is_worth_asking(anynpu_dtype dtype) {
  const Matrix square = dense_matrix(nullptr, dtype, 256, 256);
  const auto planned = plan({.x = square, .w = square, .y = square});
  return support::bool_option("onednn", beats_our_kernels(kernel_of(planned)));
}

// The kernel depends on the strides: oneDNN's SVE kernels decline most transposed and padded
// operands.
bool is_chosen(const dnnl::matmul::primitive_desc& planned) {
  static const bool is_forced = support::bool_option("onednn", false);
  const std::string_view kernel = kernel_of(planned);
  return beats_our_kernels(kernel) || (is_forced && planned && !is_reference(kernel));
}

bool has_plain_strides(const Matrix& m) {
  return (m.col_stride == 1 && m.row_stride >= m.cols) ||
         (m.row_stride == 1 && m.col_stride >= m.rows);
}

// oneDNN plans for, and runs on, the calling thread's OpenMP thread count.
class ThreadCount {
 public:
  explicit ThreadCount(int threads) { omp_set_num_threads(threads); }
  ThreadCount(const ThreadCount&) = delete;
  ThreadCount& operator=(const ThreadCount&) = delete;
  ~ThreadCount() { omp_set_num_threads(before_); }

 private:
  int before_ = omp_get_max_threads();
};

bool is_candidate(const Product& p) {
  const double products = static_cast<double>(p.y.rows * p.y.cols) * p.x.cols;
  if (products < kLeastProducts || std::min({p.y.rows, p.y.cols, p.x.cols}) < kLeastExtent ||
      p.x.dtype == ANYNPU_FLOAT64 || p.alpha != 1) {
    return false;
  }
  static const std::array worth_asking{is_worth_asking(ANYNPU_FLOAT16),
                                       is_worth_asking(ANYNPU_BFLOAT16),
                                       is_worth_asking(ANYNPU_FLOAT32)};
  const bool is_row = p.bias.row_stride == 0 && p.bias.col_stride == 1;
  const bool plain_bias = p.bias.data == nullptr || (p.beta == 1 && (is_row || accumulates(p)));
  return worth_asking.at(p.x.dtype - ANYNPU_FLOAT16) && plain_bias && has_plain_strides(p.x) &&
         has_plain_strides(p.w);
}

}  // namespace

bool suits_onednn(const Product& p) { return is_candidate(p) && is_chosen(plan(p)); }

bool multiply_on_onednn(const Product& p, int threads) {
  if (!is_candidate(p)) return false;
  const ThreadCount count(threads);
  const auto planned = plan(p);
  if (!is_chosen(planned)) return false;
  dnnl::stream stream(engine());
  dnnl::matmul(planned).execute(stream,
                                {{DNNL_ARG_SRC, {planned.src_desc(), engine(), p.x.data}},
                                 {DNNL_ARG_WEIGHTS, {planned.weights_desc(), engine(), p.w.data}},
                                 {DNNL_ARG_BIAS, {planned.bias_desc(), engine(), p.bias.data}},
                                 {DNNL_ARG_DST, {planned.dst_desc(), engine(), p.y.data}}});
  stream.wait();
  return true;
}

}  // namespace anynpu::cpu::gemm
