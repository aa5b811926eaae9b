// Schemas and kernels of the matmul ops. On meta tensors a kernel stops once it has its outputs.
#include "ops/matmul.h"

#include <torch/library.h>

#include <boost/container_hash/hash.hpp>
#include <limits>

#include "anynpu/ops.h"
#include "backend/named_group.h"
#include "bridge.h"
#include "dense.h"
#include "ops/arguments.h"

namespace anynpu::torch_ext {
namespace {

// One call's checked arguments.
class MatmulCall {
 public:
  MatmulCall(anynpu_op_kind kind, const at::Tensor& x, const at::Tensor& weight, const Bias& bias)
      : kind_(kind), check_(name_of(kind)), x_(x), weight_(weight) {
    const Argument left{"x", x};
    const Argument right{"weight", weight};
    const bool splits_rows = communicates(kind) && kind != ANYNPU_OP_MATMUL_ALL_REDUCE;
    check_.dtype(left, {at::kFloat, at::kBFloat16, at::kHalf, at::kDouble});
    check_.min_dims(left, splits_rows ? 2 : 1);
    check_.same_device(right, left);
    check_.same_dtype(right, left);
    check_.dims(right, 2);
    check_.shape(right, {x.sym_size(-1), weight.sym_size(1)}, "to match the last dim of x");
    if (!bias || !bias->defined()) return;
    bias_ = *bias;
    check_.same_device({"bias", bias_}, left);
    check_.same_dtype({"bias", bias_}, left);
    check_.shape({"bias", bias_}, {weight.sym_size(1)}, "to match the last dim of weight");
  }

  void set_options(std::string_view reduce_op, int64_t chunks) {
    reduce_ = check_.choice("reduce_op", reduce_op, {"sum", "avg"}) == 0 ? ANYNPU_SUM : ANYNPU_AVG;
    TORCH_CHECK_VALUE(chunks >= 0, name_of(kind_), ": chunks is ", chunks, "; expected 0 or more");
    chunks_ = static_cast<int32_t>(std::min<int64_t>(chunks, std::numeric_limits<int32_t>::max()));
  }

  // Makes the bias a term of this rank's partial product, in place of one of the reduced result.
  void add_bias_before_reducing() { has_partial_bias_ = bias_.defined(); }

  // Whether all ranks are about to make this call, with sizes that match.
  [[nodiscard]] bool is_agreed(const std::string& group) const {
    const bool gathers = kind_ == ANYNPU_OP_ALL_GATHER_MATMUL;
    const int64_t rows = c10::multiply_integers(x_.sizes().slice(0, x_.dim() - 1));
    // On a card, the partial bias rules out the vendor's fused op, so the route depends on it.
    const bool changes_route = has_partial_bias_ && !x_.is_cpu();
    const uint64_t key = boost::hash_value(std::tuple(
        kind_, x_.scalar_type(), reduce_, rows, weight_.size(gathers ? 0 : 1), changes_route));
    return offer_in_group(group, key, x_.device());
  }

  [[nodiscard]] SymShape product_shape() const { return with_last_dim(x_, weight_.sym_size(1)); }
  [[nodiscard]] at::Tensor output(const SymShape& shape) const {
    return empty_dense(shape, x_.scalar_type(), x_.device());
  }

  // The shape of y, which depends on the group for the forms that split rows.
  [[nodiscard]] SymShape result_shape(const std::string& group) const {
    SymShape shape = product_shape();
    if (kind_ == ANYNPU_OP_ALL_GATHER_MATMUL) shape.front() *= place_in_group(group).size;
    if (kind_ == ANYNPU_OP_MATMUL_REDUCE_SCATTER) {
      const int ranks = place_in_group(group).size;
      check_.multiple_of({"x", x_}, 0, ranks, "the size of the group");
      shape.front() /= ranks;
    }
    return shape;
  }

  void run(const std::string& group, const at::Tensor& y, const at::Tensor& gathered = {}) const {
    if (x_.is_meta()) return;
    const bool is_dense = x_.is_contiguous();
    const at::Tensor x = is_dense ? x_ : as_rows(x_);
    c10::SmallVector<at::TensorBase, 5> tensors{x, weight_, y};
    c10::SmallVector<Tensor, 3> inputs{is_dense ? rows_of(x) : view_of(x), view_of(weight_)};
    c10::SmallVector<Tensor, 2> outputs{rows_of(y)};
    if (bias_.defined()) {
      tensors.push_back(bias_);
      inputs.push_back(view_of(bias_));
    }
    if (has_partial_bias_) {
      inputs[2] = broadcast_to(inputs[2], std::array{inputs[0].shape[0], inputs[1].shape[1]});
    }
    if (gathered.defined()) {
      tensors.push_back(gathered);
      outputs.push_back(rows_of(gathered));
    }
    Op op = make_op(kind_, inputs, outputs, reduce_);
    op.chunks = chunks_;
    translate_errors([&] {
      if (communicates(kind_)) {
        run_in_group(group, op, tensors);
      } else {
        anynpu::run(op, context_for(x.device()));
      }
    });
  }

 private:
  anynpu_op_kind kind_;
  Checks check_;
  const at::Tensor& x_;
  const at::Tensor& weight_;
  at::Tensor bias_;
  bool has_partial_bias_ = false;
  anynpu_reduce_op reduce_ = ANYNPU_SUM;
  int32_t chunks_ = 0;
};

at::Tensor matmul(const at::Tensor& x, const at::Tensor& weight, const Bias& bias) {
  const MatmulCall call(ANYNPU_OP_MATMUL, x, weight, bias);
  at::Tensor y = call.output(call.product_shape());
  call.run({}, y);
  return y;
}

at::Tensor run_reducing(const MatmulCall& call, const std::string& group) {
  at::Tensor y = call.output(call.result_shape(group));
  call.run(group, y);
  return y;
}

template <anynpu_op_kind Kind>
at::Tensor reducing_matmul(const at::Tensor& x, const at::Tensor& weight, const Bias& bias,
                           std::string_view group, std::string_view reduce_op, int64_t chunks) {
  MatmulCall call(Kind, x, weight, bias);
  call.set_options(reduce_op, chunks);
  return run_reducing(call, std::string(group));
}

std::tuple<at::Tensor, at::Tensor> all_gather_matmul(const at::Tensor& x, const at::Tensor& weight,
                                                     const Bias& bias, std::string_view group,
                                                     int64_t chunks) {
  MatmulCall call(ANYNPU_OP_ALL_GATHER_MATMUL, x, weight, bias);
  call.set_options("sum", chunks);
  const std::string name(group);
  at::Tensor y = call.output(call.result_shape(name));
  at::Tensor gathered = call.output(with_last_dim(y, x.sym_size(-1)));
  call.run(name, y, gathered);
  return {std::move(y), std::move(gathered)};
}

// The compiler's ops fuse only if all ranks offer to. Otherwise they call the functional collective
// that they stand for, as a peer does that runs eagerly or has compiled another graph.

at::Tensor run_collective(const char* name, std::vector<c10::IValue> arguments) {
  const c10::IValue started = call_op(name, std::move(arguments));
  return call_op("_c10d_functional::wait_tensor", {started}).toTensor();
}

template <anynpu_op_kind Kind>
at::Tensor offer_reducing_matmul(const at::Tensor& x, const at::Tensor& weight, const Bias& bias,
                                 const std::string& group, const std::string& reduce_op) {
  MatmulCall call(Kind, x, weight, bias);
  call.set_options(reduce_op, 0);
  call.add_bias_before_reducing();
  if (x.is_meta() || call.is_agreed(group)) return run_reducing(call, group);
  const at::Tensor partial = matmul(x, weight, bias);
  if (Kind == ANYNPU_OP_MATMUL_ALL_REDUCE) {
    return run_collective("_c10d_functional::all_reduce_", {partial, reduce_op, group});
  }
  return run_collective("_c10d_functional::reduce_scatter_tensor",
                        {partial, reduce_op, place_in_group(group).size, group});
}

std::tuple<at::Tensor, at::Tensor> offer_all_gather_matmul(const at::Tensor& x,
                                                           const at::Tensor& weight,
                                                           const Bias& bias,
                                                           const std::string& group) {
  if (x.is_meta() || MatmulCall(ANYNPU_OP_ALL_GATHER_MATMUL, x, weight, bias).is_agreed(group)) {
    return all_gather_matmul(x, weight, bias, group, 0);
  }
  const at::Tensor gathered = run_collective("_c10d_functional::all_gather_into_tensor",
                                             {x.contiguous(), place_in_group(group).size, group});
  return {matmul(gathered, weight, bias), gathered};
}

template <typename Kernel>
void define(torch::Library& library, std::string_view name, std::string_view signature,
            Kernel kernel) {
  const std::string op(name);
  library.def((op + std::string(signature)).c_str(), {at::Tag::pt2_compliant_tag});
  for (const auto key :
       {c10::DispatchKey::CPU, c10::DispatchKey::PrivateUse1, c10::DispatchKey::Meta}) {
    library.impl(op.c_str(), torch::dispatch(key, Kernel(kernel)));
  }
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(anynpu, library) {
  define(library, "matmul", "(Tensor x, Tensor weight, Tensor? bias=None) -> Tensor", &matmul);
  // Unlike the ops in torch.ops.npu, these two compute reduce(x @ weight + bias).
  constexpr std::string_view kReducing =
      "(Tensor x, Tensor weight, Tensor? bias, str group, str reduce_op) -> Tensor";
  define(library, "offer_matmul_all_reduce", kReducing,
         &offer_reducing_matmul<ANYNPU_OP_MATMUL_ALL_REDUCE>);
  define(library, "offer_matmul_reduce_scatter", kReducing,
         &offer_reducing_matmul<ANYNPU_OP_MATMUL_REDUCE_SCATTER>);
  define(library, "offer_all_gather_matmul",
         "(Tensor x, Tensor weight, Tensor? bias, str group) -> (Tensor, Tensor)",
         &offer_all_gather_matmul);
}

TORCH_LIBRARY_FRAGMENT(npu, library) {
  constexpr std::string_view kReducing =
      "(Tensor x, Tensor weight, Tensor? bias=None, str group=\"\", str reduce_op=\"sum\", "
      "int chunks=0) -> Tensor";
  define(library, "matmul_all_reduce", kReducing, &reducing_matmul<ANYNPU_OP_MATMUL_ALL_REDUCE>);
  define(library, "matmul_reduce_scatter", kReducing,
         &reducing_matmul<ANYNPU_OP_MATMUL_REDUCE_SCATTER>);
  define(library, "all_gather_matmul",
         "(Tensor x, Tensor weight, Tensor? bias=None, str group=\"\", int chunks=0) -> "
         "(Tensor, Tensor)",
         &all_gather_matmul);
}

}  // namespace anynpu::torch_ext
