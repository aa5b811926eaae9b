// Checks the arguments of one collective while it builds the request.
#pragma once

#include <ATen/MemoryOverlap.h>

#include "backend/backend.h"
#include "backend/group_executor.h"

namespace anynpu::torch_ext {

inline bool is_plain(const at::Tensor& tensor) {
  return tensor.layout() == at::kStrided && !tensor.is_quantized() && !tensor.is_nested();
}

inline bool is_writable(const at::Tensor& tensor) {
  return tensor.is_contiguous() || at::has_internal_overlap(tensor) != at::MemOverlap::Yes;
}

class RequestBuilder {
 public:
  RequestBuilder(const Backend& backend, anynpu_collective_kind kind, WorkName work_name)
      : work_name(work_name),
        request{.kind = kind},
        rank_(backend.getRank()),
        size_(backend.getSize()) {}

  template <typename... Text>
  void require(bool holds, const Text&... text) const {
    TORCH_CHECK_VALUE(holds, name_of(request.kind), ": ", text...);
  }

  // c10d's lists date from when a rank could have several devices.
  template <typename T>
  const T& only(const std::vector<T>& list) const {
    require(list.size() == 1, "got ", list.size(), " tensors or lists; expected one");
    return list[0];
  }

  // Returns whether this rank is the root.
  bool set_root(int64_t root) {
    require(root >= 0 && root < size_, "the root is ", root, "; expected 0 to ", size_ - 1);
    request.root = static_cast<int>(root);
    return root == rank_;
  }

  void set_reduce(const c10d::ReduceOp& op) {
    static_assert(int{c10d::ReduceOp::PREMUL_SUM} == ANYNPU_PREMUL_SUM);
    require(op.op_ <= c10d::ReduceOp::PREMUL_SUM, "unknown reduce op ", int{op.op_});
    request.reduce = static_cast<anynpu_reduce_op>(op.op_);
    is_reduction_ = true;
    if (request.reduce != ANYNPU_PREMUL_SUM) return;
    const auto* factor = static_cast<c10d::PreMulSumSupplement*>(op.supplement_.get());
    require(factor != nullptr, "PREMUL_SUM needs a factor");
    request.factor = factor->tensor_factor.defined() ? factor->tensor_factor.item<double>()
                                                     : factor->double_factor;
  }

  void add_collective() {
    request.collectives.emplace_back();
    dtype_.reset();
  }
  void reads(const at::Tensor& tensor) {
    check(tensor);
    current().send.tensors.push_back(tensor);
  }
  void writes(const at::Tensor& tensor) {
    check(tensor);
    current().recv.tensors.push_back(tensor);
    require(tensor.is_sparse() || is_writable(tensor),
            "an output's elements share memory; clone() it first");
  }

  // One tensor for each rank, of which this rank's matches `own`.
  void reads_each(const std::vector<at::Tensor>& tensors, const at::Tensor& own) {
    check_each(tensors, own);
    for (const at::Tensor& tensor : tensors) reads(tensor);
  }
  void writes_each(const std::vector<at::Tensor>& tensors, const at::Tensor& own) {
    check_each(tensors, own);
    for (const at::Tensor& tensor : tensors) writes(tensor);
  }
  void check_list(size_t length) const {
    require(length == static_cast<size_t>(size_), "a list has ", length,
            " entries; expected one for each of the ", size_, " ranks");
  }

  void gathers(const at::Tensor& whole, const at::Tensor& part) {
    reads(part);
    writes(whole);
    cut_evenly(current().recv, part);
  }
  void scatters(const at::Tensor& part, const at::Tensor& whole) {
    reads(whole);
    writes(part);
    cut_evenly(current().send, part);
  }

  // Cuts the side's tensor along dim 0; evenly if there are no splits.
  void cut_rows(TensorParts& side, const std::vector<int64_t>& splits) const {
    const at::Tensor& tensor = side.tensors[0];
    require(tensor.dim() > 0, "a tensor has no dim to split");
    const int64_t rows = tensor.size(0);
    if (splits.empty()) {
      require(rows % size_ == 0, "dim 0 is ", rows, "; expected a multiple of ", size_);
      side.counts.assign(size_, tensor.numel() / size_);
      return;
    }
    check_list(splits.size());
    int64_t total = 0;
    for (const int64_t split : splits) {
      require(split >= 0 && split <= rows, "a split size is ", split, "; expected 0 to ", rows);
      side.counts.push_back(split == 0 ? 0 : split * (tensor.numel() / rows));
      total += split;
    }
    require(total == rows, "the split sizes add up to ", total, "; expected dim 0, ", rows);
  }

  void check_own_part(int64_t count, int64_t expected) const {
    require(count == expected, "this rank's own part has ", count, " elements on one side and ",
            expected, " on the other");
  }

  void check_pairs(size_t outputs, size_t inputs) const {
    require(outputs == inputs, "got ", inputs, " inputs and ", outputs, " outputs");
  }

  CollectiveTensors& current() { return request.collectives.back(); }

  WorkName work_name;
  CollectiveRequest request;
  std::optional<c10::Device> device;

 private:
  void check_each(const std::vector<at::Tensor>& tensors, const at::Tensor& own) const {
    check_list(tensors.size());
    check_own_part(tensors[rank_].numel(), own.numel());
  }

  void cut_evenly(TensorParts& side, const at::Tensor& part) const {
    const int64_t whole = side.tensors[0].numel();
    require(whole == part.numel() * size_, "the whole tensor has ", whole, " elements; expected ",
            size_, " ranks times ", part.numel());
    side.counts.assign(size_, part.numel());
  }

  void check(const at::Tensor& tensor) {
    if (!device) device = tensor.device();
    require(tensor.device() == *device, "tensors are on both ", *device, " and ", tensor.device());
    if (tensor.is_sparse() && request.kind == ANYNPU_ALL_REDUCE && device->is_cpu()) {
      require(request.reduce == ANYNPU_SUM ||
                  (request.reduce == ANYNPU_AVG && tensor.is_floating_point()),
              "a sparse tensor takes only SUM, or AVG of floating-point values");
      return;
    }
    require(is_plain(tensor),
            "expected a dense tensor; only all_reduce takes sparse ones, as COO on the CPU");
    check_plain_memory(tensor);
    const c10::ScalarType dtype = tensor.scalar_type();
    if (!dtype_ && is_reduction_) check_reducible(dtype);
    if (!dtype_) dtype_ = dtype;
    require(dtype == *dtype_, "tensors have both dtypes ", *dtype_, " and ", dtype);
  }

  void check_reducible(c10::ScalarType type) const {
    const anynpu_reduce_op op = request.reduce;
    const bool is_linear = op == ANYNPU_SUM || op == ANYNPU_AVG || op == ANYNPU_PREMUL_SUM;
    const auto dtype = find_dtype(type);
    require(dtype && (c10::isComplexType(type) ? is_linear : is_reducible(*dtype, op)), name_of(op),
            " is not defined for the dtype ", type);
  }

  int rank_;
  int size_;
  bool is_reduction_ = false;
  std::optional<c10::ScalarType> dtype_;
};

}  // namespace anynpu::torch_ext
