#include "anynpu/replay.h"

#include <algorithm>
#include <cstring>
#include <mutex>
#include <thread>

#include "anynpu/collective_parts.h"
#include "anynpu/dump.h"
#include "anynpu/ops.h"
#include "anynpu/staging.h"
#include "anynpu/workspace.h"
#include "warn.h"

namespace anynpu {
namespace {

template <typename Enum, typename Names, typename Name = std::identity>
Enum parse(const Names& names, std::string_view text, Name name = {}) {
  const auto found = std::ranges::find(names, text, name);
  if (found == names.end()) fail(ANYNPU_INVALID_ARGUMENT, "unknown name '{}'", text);
  return static_cast<Enum>(found - names.begin());
}

// A device tensor with the recorded layout.
Tensor allocate(const ReplayTensor& recorded, Workspace& workspace) {
  constexpr double kMostElements = 0x1p48;  // keeps the index arithmetic from overflowing
  const auto dtype = parse<anynpu_dtype>(kDtypes, recorded.dtype, &DtypeInfo::name);
  bool valid = recorded.shape.size() == recorded.strides.size();
  double count = 1;
  for (size_t d = 0; valid && d < recorded.shape.size(); ++d) {
    const auto extent = static_cast<double>(recorded.shape[d]);
    count *= std::max(extent, 1.0);
    valid = extent >= 0 && recorded.strides[d] >= 0 && count < kMostElements &&
            extent * static_cast<double>(recorded.strides[d]) < kMostElements;
  }
  if (!valid) fail(ANYNPU_INVALID_ARGUMENT, "a tensor has an impossible shape or strides");
  Tensor tensor = contiguous_tensor(nullptr, dtype, recorded.shape);
  std::ranges::copy(recorded.strides, tensor.strides);
  tensor.data = workspace.allocate(extent_bytes(tensor));
  return tensor;
}

Tensor view_of_bytes(ReplayTensor& recorded, const Tensor& like) {
  const Tensor view = contiguous_tensor(recorded.bytes.data(), like.dtype, shape_of(like));
  if (extent_bytes(view) != recorded.bytes.size()) {
    fail(ANYNPU_INVALID_ARGUMENT, "{} comes with {} bytes", describe(view), recorded.bytes.size());
  }
  return view;
}

void put(ReplayTensor& recorded, Tensor to, const Context& context) {
  Tensor from = view_of_bytes(recorded, to);
  // A broadcast dim is written once.
  for (int d = 0; d < to.dims; ++d) {
    if (to.strides[d] == 0 && to.shape[d] > 1) from.shape[d] = to.shape[d] = 1;
  }
  upload(from, to, context);
}

std::vector<Span> as_spans(std::span<const Tensor> tensors, size_t expected, anynpu_dtype dtype) {
  std::vector<Span> spans;
  for (const Tensor& tensor : tensors) {
    if (tensor.dtype != dtype || !is_contiguous(tensor)) break;
    spans.push_back({tensor.data, static_cast<size_t>(element_count(tensor))});
  }
  if (spans.size() != expected || tensors.size() != expected) {
    fail(ANYNPU_INVALID_ARGUMENT, "expected {} contiguous {} buffers", expected, name_of(dtype));
  }
  return spans;
}

void run_collective(const ReplayCall& call, std::span<const Tensor> inputs,
                    std::span<const Tensor> outputs, Group& group, const Context& context) {
  const auto kind = parse<anynpu_collective_kind>(kCollectiveNames, call.name);
  const auto any = inputs.empty() ? outputs : inputs;
  const anynpu_dtype dtype = any.empty() ? ANYNPU_UINT8 : any[0].dtype;
  Collective collective{.kind = kind,
                        .dtype = dtype,
                        .reduce = parse<anynpu_reduce_op>(kReduceOpNames, call.reduce),
                        .root = call.root,
                        .factor = call.scalars.empty() ? 1 : call.scalars[0]};
  const Place place{group.rank(), std::vector<int>(group.size())};
  // The root of a broadcast has recorded its buffer as an input too.
  const bool is_source = kind == ANYNPU_BROADCAST && group.rank() == call.root;
  const auto send = as_spans(inputs, is_source ? 1 : send_part_count(collective, place), dtype);
  const auto recv = as_spans(outputs, recv_part_count(collective, place), dtype);
  if (is_source) run(make_op(ANYNPU_OP_COPY, inputs, outputs), context);
  if (!is_source && !send.empty()) collective.send = send.data();
  if (!recv.empty()) collective.recv = recv.data();
  group.run(collective, context);
}

void run_op(const ReplayCall& call, std::span<const Tensor> inputs, std::span<Tensor> outputs,
            Group& group, const Context& context) {
  Op op = make_op(parse<anynpu_op_kind>(kOpNames, call.name), inputs, outputs,
                  parse<anynpu_reduce_op>(kReduceOpNames, call.reduce), call.scalars);
  alias_updated_outputs(op.kind, inputs, outputs);
  op.chunks = call.chunks;
  if (!outputs.empty() && call.value.size() == size_of(outputs[0].dtype)) {
    op.value = call.value.data();
  }
  communicates(op.kind) ? group.run(op, context) : run(op, context);
}

void run_rank(ReplayCall& call, Group& group, const Context& context) {
  Workspace workspace(context);
  std::vector<Tensor> inputs;
  std::vector<Tensor> outputs;
  for (ReplayTensor& input : call.inputs) {
    put(input, inputs.emplace_back(allocate(input, workspace)), context);
  }
  outputs.reserve(call.outputs.size());
  for (const ReplayTensor& output : call.outputs) outputs.push_back(allocate(output, workspace));

  if (std::ranges::count(kOpNames, call.name) > 0) {
    run_op(call, inputs, outputs, group, context);
  } else {
    run_collective(call, inputs, outputs, group, context);
  }

  for (size_t i = 0; i < outputs.size(); ++i) {
    call.outputs[i].bytes.resize(element_count(outputs[i]) * size_of(outputs[i].dtype));
    download(outputs[i], view_of_bytes(call.outputs[i], outputs[i]), context);
  }
}

}  // namespace

Replayer::Replayer(const Plugin& plugin) : plugin_(plugin) { start_dump(std::nullopt); }

Replayer::~Replayer() { warn_on_failure(stop_dump); }

void Replayer::run(std::vector<ReplayCall>& ranks) {
  std::vector<int> devices(ranks.size());
  for (int rank = 0; rank < std::ssize(ranks); ++rank) devices[rank] = rank % device_count(plugin_);
  auto& groups = groups_by_size_[ranks.size()];
  if (groups.empty()) groups = Group::create_all(plugin_, devices);

  std::once_flag failed;
  std::exception_ptr first_failure;
  std::vector<std::jthread> threads;
  threads.reserve(ranks.size());
  for (size_t rank = 0; rank < ranks.size(); ++rank) {
    threads.emplace_back([&, rank] {
      try {
        const Stream stream(plugin_, devices[rank]);
        run_rank(ranks[rank], *groups[rank], stream.context());
      } catch (const std::exception& error) {
        std::call_once(failed, [&] { first_failure = std::current_exception(); });
        for (const auto& group : groups) group->abort(error.what());
      }
    });
  }
  threads.clear();
  if (!first_failure) return;
  groups.clear();
  std::rethrow_exception(first_failure);
}

}  // namespace anynpu
