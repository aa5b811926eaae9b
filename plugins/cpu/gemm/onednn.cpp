#include "plugins/cpu/gemm/onednn.h"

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

bool kernel_is(const dnnl::matmul::primitive_desc& planned, std::string_view kind) {
  return planned && std::string_view(planned.impl_info_str()).find(kind) != std::string_view::npos;
}

bool is_chosen(anynpu_dtype dtype) {
  const Matrix square = dense_matrix(nullptr, dtype, 256, 256);
  const auto planned = plan({.x = square, .w = square, .y = square});
  const bool is_faster =
      kernel_is(planned, "amx") || kernel_is(planned, "sve") || kernel_is(planned, "acl");
  return support::bool_option("onednn", is_faster);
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

}  // namespace

bool suits_onednn(const Product& p) {
  const double products = static_cast<double>(p.y.rows * p.y.cols) * p.x.cols;
  if (products < kLeastProducts || std::min({p.y.rows, p.y.cols, p.x.cols}) < kLeastExtent ||
      p.x.dtype == ANYNPU_FLOAT64 || p.alpha != 1) {
    return false;
  }
  static const std::array chosen{is_chosen(ANYNPU_FLOAT16), is_chosen(ANYNPU_BFLOAT16),
                                 is_chosen(ANYNPU_FLOAT32)};
  const bool is_row = p.bias.row_stride == 0 && p.bias.col_stride == 1;
  const bool plain_bias = p.bias.data == nullptr || (p.beta == 1 && (is_row || accumulates(p)));
  return chosen.at(p.x.dtype - ANYNPU_FLOAT16) && plain_bias && has_plain_strides(p.x) &&
         has_plain_strides(p.w);
}

bool multiply_on_onednn(const Product& p, int threads) {
  const ThreadCount count(threads);
  const auto planned = plan(p);
  if (!planned || kernel_is(planned, "ref")) return false;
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
