// Turns one call into a record.
#include <chrono>
#include <cmath>

#include "anynpu/dump.h"
#include "anynpu/ops.h"
#include "dump/session.h"
#include "group/parts.h"
#include "ops/rules.h"

namespace anynpu {
namespace {

Json describe_all(std::span<const Tensor> tensors) {
  Json list = Json::array();
  for (const Tensor& t : tensors) {
    list.push_back(
        {{"dtype", name_of(t.dtype)}, {"shape", shape_of(t)}, {"strides", strides_of(t)}});
  }
  return list;
}

// JSON has no infinity or NaN.
Json number(double value) {
  return std::isfinite(value) ? Json(value) : Json(std::format("{}", value));
}

std::vector<Tensor> as_tensors(std::span<const Span> parts, anynpu_dtype dtype) {
  std::vector<Tensor> tensors;
  for (const Span& part : parts) tensors.push_back(group::as_tensor(part, dtype));
  return tensors;
}

}  // namespace

struct Recording::Pending {
  std::shared_ptr<DumpSession> session;
  Context context;
  Json record;
  std::vector<Tensor> outputs;
  std::vector<NamedTensor> tensors;

  // Null unless a dump takes the call.
  static std::shared_ptr<Pending> start(std::string_view name, std::span<const Tensor> inputs,
                                        std::span<const Tensor> outputs, const Context& context,
                                        const GroupCall& call) {
    auto session = DumpSession::current();
    if (!session || !session->takes(name)) return nullptr;
    size_t bytes = 0;
    for (const auto& list : {inputs, outputs}) {
      for (const Tensor& tensor : list) bytes += element_count(tensor) * size_of(tensor.dtype);
    }
    if (!session->prepare(*context.plugin, session->takes_tensors() ? bytes : 0)) return nullptr;

    auto pending = std::make_shared<Pending>(std::move(session), context);
    const std::chrono::duration<double> now = std::chrono::system_clock::now().time_since_epoch();
    pending->record = {{"index", 0},
                       {"name", name},
                       {"plugin", context.plugin->name},
                       {"route", nullptr},
                       {"time", now.count()},
                       {"inputs", describe_all(inputs)},
                       {"outputs", describe_all(outputs)}};
    if (!call.labels.empty()) {
      pending->record["group"] = {{"id", std::format("{:016x}", call.group)},
                                  {"sequence", call.sequence},
                                  {"rank", call.rank},
                                  {"ranks", call.labels}};
    }
    pending->outputs.assign(outputs.begin(), outputs.end());
    pending->keep("input", inputs);
    return pending;
  }

  void keep(std::string_view role, std::span<const Tensor> list) {
    if (!session->takes_tensors()) return;
    try {
      for (size_t i = 0; i < list.size(); ++i) {
        HostTensor packed = HostTensor::like(list[i]);
        download(list[i], packed.view, context);
        tensors.push_back({std::format("{}{}", role, i), std::move(packed)});
      }
    } catch (const std::bad_alloc&) {
      session->give_up("out of host memory");
    } catch (const Error& error) {
      if (error.status() != ANYNPU_OUT_OF_MEMORY) throw;
      session->give_up(error.what());
    }
  }
};

void Recording::begin(const Op& op, const Context& context, const GroupCall& call) {
  pending_ = Pending::start(name_of(op.kind), inputs_of(op), outputs_of(op), context, call);
  if (!pending_) return;
  Json& record = pending_->record;
  record["reduce"] = name_of(op.reduce);
  record["scalars"] = Json::array();
  for (const double scalar : scalars_of(op)) record["scalars"].push_back(number(scalar));
  const OpRow& row = row_of(op.kind);
  if (row.count(OpAttribute::kChunkCount) > 0) record["chunks"] = op.chunks;
  if (row.count(OpAttribute::kElement) > 0) {
    record["value"] =
        std::span(static_cast<const uint8_t*>(op.value), size_of(op.outputs[0].dtype));
  }
}

void Recording::begin(const Collective& collective, const Context& context, const GroupCall& call) {
  const auto [kind, dtype, reduce, root, factor, send, recv, detail] = collective;
  const Place place{call.rank, {call.labels.begin(), call.labels.end()}};
  const std::vector<Tensor> outputs = as_tensors(recv_parts(collective, place), dtype);
  const bool is_source = kind == ANYNPU_BROADCAST && call.rank == root;
  pending_ = Pending::start(name_of(kind),
                            is_source ? outputs : as_tensors(send_parts(collective, place), dtype),
                            outputs, context, call);
  if (!pending_) return;
  Json& record = pending_->record;
  record["reduce"] = name_of(reduce);
  record["scalars"] = reduce == ANYNPU_PREMUL_SUM ? Json::array({number(factor)}) : Json::array();
  record["root"] = root;
}

void Recording::end(Route route) {
  pending_->record["route"] = kRouteNames.at(static_cast<size_t>(route));
  pending_->keep("output", pending_->outputs);
  pending_->session->write(std::move(pending_->record), pending_->tensors);
  pending_.reset();
}

}  // namespace anynpu
