#include "backend/request.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/sparse_coo_tensor.h>

#include <algorithm>

#include "bridge.h"
#include "compat/tensor_internals.h"
#include "dense.h"

namespace anynpu::torch_ext {
namespace {

using Spans = c10::SmallVector<Span, 8>;
// Copies leave no trace in autograd, and may write to inference tensors.
using BelowAutograd = at::AutoDispatchBelowADInplaceOrView;

// How the group sees a tensor's elements: each is `width` values of `dtype`.
struct ElementFormat {
  anynpu_dtype dtype;
  size_t width;
  const char* name = nullptr;  // of the tensor's own dtype, where `dtype` does not tell it
};

const char* element_name(c10::ScalarType type) {
  const auto dtype = find_dtype(type);
  // NOLINTNEXTLINE(bugprone-suspicious-stringview-data-usage): the names are literals
  return dtype ? name_of(*dtype).data() : c10::toString(type);
}

ElementFormat element_format(const at::Tensor& tensor) {
  const c10::ScalarType type = tensor.scalar_type();
  const bool is_complex = c10::isComplexType(type);
  const auto dtype = find_dtype(is_complex ? c10::toRealValueType(type) : type);
  if (dtype && !is_complex) return {*dtype, 1};
  const char* name = element_name(type);
  return dtype ? ElementFormat{*dtype, 2, name}
               : ElementFormat{ANYNPU_UINT8, tensor.itemsize(), name};
}

void add_spans(Spans& spans, const at::Tensor& dense, const TensorParts& side,
               ElementFormat element) {
  // Asking for a writable pointer also gives a lazily cloned tensor its own memory.
  void* data = dense.data_ptr();
  if (side.counts.empty()) spans.push_back({data, dense.numel() * element.width});
  for (const int64_t count : side.counts) {
    spans.push_back({data, count * element.width});
    data = advance(data, element.dtype, count * element.width);
  }
}

class RequestRunner {
 public:
  RequestRunner(const CollectiveRequest& request, Group& group, c10::Device device, bool on_worker)
      : request_(request), group_(group), device_(device), on_worker_(on_worker) {}

  void run() {
    if (is_worth_packing()) return run_packed();
    for (const CollectiveTensors& collective : request_.collectives) {
      if (!collective.recv.tensors.empty() && collective.recv.tensors[0].is_sparse()) {
        all_reduce_sparse(collective.recv.tensors[0]);
      } else {
        run_collective(request_.kind, request_.reduce, collective);
      }
    }
  }

 private:
  void run_collective(anynpu_collective_kind kind, anynpu_reduce_op reduce,
                      const CollectiveTensors& collective, const char* detail = nullptr) {
    const auto& inputs = collective.send.tensors;
    const auto& outputs = collective.recv.tensors;
    ElementFormat element = kind == ANYNPU_BARRIER
                                ? ElementFormat{ANYNPU_UINT8, 1}
                                : element_format(inputs.empty() ? outputs[0] : inputs[0]);
    if (reduces(kind) && compat::is_real_view_of_complex(inputs[0])) {
      element.name = element_name(c10::toComplexType(inputs[0].scalar_type()));
    }
    const bool in_place = kind == ANYNPU_ALL_REDUCE || kind == ANYNPU_REDUCE;

    c10::SmallVector<at::Tensor, 2> input_copies;
    c10::SmallVector<std::pair<const at::Tensor*, at::Tensor>, 2> output_copies;
    Spans send;
    Spans recv;
    for (const at::Tensor& input : inputs) {
      add_spans(send, is_dense(input) ? input : input_copies.emplace_back(dense_copy(input)),
                collective.send, element);
    }
    for (const at::Tensor& output : outputs) {
      if (is_dense(output)) {
        add_spans(recv, output, collective.recv, element);
        continue;
      }
      output_copies.emplace_back(&output, in_place ? input_copies[0] : empty_dense_like(output));
      add_spans(recv, output_copies.back().second, collective.recv, element);
    }
    if (kind == ANYNPU_BROADCAST && recv.empty()) std::swap(send, recv);

    Context context = context_for_call(device_, request_.timeout);
    // A second calling thread would bring a second team of OpenMP threads.
    if (on_worker_) context.threads = 1;
    group_.run(Collective{.kind = kind,
                          .dtype = element.dtype,
                          .reduce = reduce,
                          .root = request_.root,
                          .factor = request_.factor,
                          .send = send.empty() ? nullptr : send.data(),
                          .recv = recv.empty() ? nullptr : recv.data(),
                          .detail = detail != nullptr ? detail : element.name},
               context);
    for (const auto& [output, copy] : output_copies) assign(*output, copy);
  }

  // Many small all-reduces cost more than two copies, once each takes more than one exchange
  // through shared memory. Every rank decides alike.
  [[nodiscard]] bool is_worth_packing() const {
    constexpr size_t kSmallBytes = 64 << 10;
    const auto& collectives = request_.collectives;
    if (collectives.size() < 2 || request_.kind != ANYNPU_ALL_REDUCE) return false;
    const bool is_one_island = std::ranges::max(group_.islands()) == 0;
    if (is_one_island && group_.size() <= 2) return false;
    const auto dtype = collectives[0].recv.tensors[0].dtype();
    size_t bytes = 0;
    for (const CollectiveTensors& collective : collectives) {
      const at::Tensor& tensor = collective.recv.tensors[0];
      if (tensor.is_sparse() || tensor.dtype() != dtype) return false;
      bytes += tensor.nbytes();
    }
    return bytes <= collectives.size() * kSmallBytes;
  }

  void run_packed() {
    const BelowAutograd guard;
    std::vector<at::Tensor> flat = request_.results();
    std::vector<int64_t> sizes;
    for (at::Tensor& tensor : flat) {
      tensor = tensor.reshape(-1);
      sizes.push_back(tensor.numel());
    }
    const at::Tensor packed = at::cat(flat);
    const char* dtype = element_format(packed).name;
    const std::string detail = std::format("{}{}sizes [{}]", dtype != nullptr ? dtype : "",
                                           dtype != nullptr ? " of " : "", join(sizes));
    run_collective(ANYNPU_ALL_REDUCE, request_.reduce, {{{packed}}, {{packed}}}, detail.c_str());
    for (int64_t start = 0; const at::Tensor& tensor : request_.results()) {
      tensor.copy_(packed.narrow(0, start, tensor.numel()).view(tensor.sizes()));
      start += tensor.numel();
    }
  }

  // Concatenates the ranks' tensors along dim 0, where rank r has rows[r] rows.
  at::Tensor gather_rows(const at::Tensor& mine, c10::IntArrayRef rows) {
    std::vector<int64_t> shape = mine.sizes().vec();
    const int64_t row_size = c10::multiply_integers(mine.sizes().slice(1));
    TensorParts all;
    shape[0] = 0;
    for (const int64_t count : rows) {
      shape[0] += count;
      all.counts.push_back(count * row_size);
    }
    all.tensors.push_back(at::empty(shape, mine.options()));
    run_collective(ANYNPU_ALL_GATHER, ANYNPU_SUM, {{{mine}}, all});
    return all.tensors[0];
  }

  // Every rank adds up all ranks' entries, in the same order.
  void all_reduce_sparse(const at::Tensor& tensor) {
    const BelowAutograd guard;
    const at::Tensor mine = tensor.coalesce();
    std::vector<int64_t> facts{mine.values().size(0), mine.sparse_dim()};
    facts.insert(facts.end(), mine.sizes().begin(), mine.sizes().end());
    const at::Tensor row = at::empty({1, std::ssize(facts)}, at::kLong);
    std::ranges::copy(facts, row.data_ptr<int64_t>());
    const at::Tensor table = gather_rows(row, std::vector<int64_t>(group_.size(), 1));

    std::vector<int64_t> entries;
    for (int rank = 0; rank < group_.size(); ++rank) {
      const std::span theirs(table.data_ptr<int64_t>() + (rank * facts.size()), facts.size());
      if (!std::equal(facts.begin() + 1, facts.end(), theirs.begin() + 1)) {
        fail(ANYNPU_MISMATCH,
             "ranks disagree on a sparse all_reduce: rank {} has shape [{}] with {} sparse dims, "
             "and rank {} has [{}] with {}",
             group_.rank(), join(mine.sizes()), facts[1], rank, join(theirs.subspan(2)), theirs[1]);
      }
      entries.push_back(theirs[0]);
    }
    const at::Tensor indices = gather_rows(mine.indices().t(), entries).t().contiguous();
    const at::Tensor values = gather_rows(mine.values(), entries);
    const at::Tensor sum =
        at::sparse_coo_tensor(indices, values, mine.sizes(), mine.options()).coalesce();
    if (request_.reduce == ANYNPU_AVG) sum.values().div_(group_.size());
    tensor.copy_(sum);
  }

  const CollectiveRequest& request_;
  Group& group_;
  c10::Device device_;
  bool on_worker_;
};

std::vector<at::Tensor> collect(const CollectiveRequest& request,
                                TensorParts CollectiveTensors::* side,
                                TensorParts CollectiveTensors::* otherwise) {
  std::vector<at::Tensor> tensors;
  for (const CollectiveTensors& collective : request.collectives) {
    const auto& chosen =
        (collective.*((collective.*side).tensors.empty() ? otherwise : side)).tensors;
    tensors.insert(tensors.end(), chosen.begin(), chosen.end());
  }
  return tensors;
}

}  // namespace

std::vector<at::Tensor> CollectiveRequest::inputs() const {
  return collect(*this, &CollectiveTensors::send, &CollectiveTensors::recv);
}

std::vector<at::Tensor> CollectiveRequest::results() const {
  return collect(*this, &CollectiveTensors::recv,
                 kind == ANYNPU_GATHER ? &CollectiveTensors::recv : &CollectiveTensors::send);
}

const char* text_of(const std::exception& error) {
  const auto* torch_error = dynamic_cast<const c10::Error*>(&error);
  return torch_error != nullptr ? torch_error->what_without_backtrace() : error.what();
}

Context context_for_call(c10::Device device, Milliseconds timeout) {
  Context context = context_for(device);
  context.timeout = timeout;
  context.may_defer = true;
  return context;
}

void run_request(const CollectiveRequest& request, Group& group, c10::Device device,
                 bool on_worker) {
  try {
    RequestRunner(request, group, device, on_worker).run();
  } catch (const std::exception& error) {
    // Peers would otherwise pair this collective with this rank's next one.
    if (group.size() > 1) group.abort(text_of(error));
    throw;
  }
}

// A receive's copy starts with the tensor's values, as the message may be shorter.
TensorMessage::TensorMessage(const at::Tensor& tensor, bool is_send, int peer, int tag)
    : tensor_(tensor), copy_(is_dense(tensor) ? at::Tensor() : dense_copy(tensor)) {
  const auto dtype = find_dtype(tensor.scalar_type());
  const ElementFormat element = dtype ? ElementFormat{*dtype, 1} : element_format(tensor);
  const at::Tensor& dense = copy_.defined() ? copy_ : tensor_;
  message_ = {.is_send = is_send ? 1 : 0,
              .peer = peer,
              .tag = tag,
              .dtype = element.dtype,
              .buffer = {dense.data_ptr(), dense.numel() * element.width}};
}

bool TensorMessage::deliver() const {
  if (message_.is_send != 0 || !copy_.defined()) return false;
  assign(tensor_, copy_);
  return true;
}

}  // namespace anynpu::torch_ext
