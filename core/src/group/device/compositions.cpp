// The collectives that a plugin does not take as they are, composed from those that it does.
#include <algorithm>
#include <array>
#include <bit>

#include "anynpu/ops.h"
#include "anynpu/workspace.h"
#include "group/device/call_launcher.h"

namespace anynpu::group {
namespace {

// The most scratch memory that a composed reduction takes at a time.
constexpr size_t kScratchBytes = 32 << 20;

bool lie_back_to_back(std::span<const Span> parts, anynpu_dtype dtype) {
  void* next = parts[0].data;
  for (const Span& part : parts) {
    if (part.data == nullptr || part.data != next) return false;
    next = advance(next, dtype, static_cast<int64_t>(part.count));
  }
  return true;
}

// Never null, even if all parts are empty: SDKs refuse that.
std::vector<Span> scratch_like(std::span<const Span> parts, anynpu_dtype dtype,
                               Workspace& workspace) {
  const size_t count = std::max<size_t>(total_count(parts), 1);
  return back_to_back(parts, dtype, workspace.allocate(count * size_of(dtype)));
}

// Bools are bytes of 0 or 1, on which "or" is MAX and "and" is MIN.
Collective bools_as(anynpu_dtype dtype, Collective c) {
  const bool is_and =
      c.reduce == ANYNPU_PRODUCT || c.reduce == ANYNPU_MIN || c.reduce == ANYNPU_BAND;
  c.dtype = dtype;
  c.reduce = is_and ? ANYNPU_MIN : ANYNPU_MAX;
  return c;
}

// The type in which an AVG or PREMUL_SUM is summed so that it is rounded only once. Dividing
// bfloat16, which has float32's range, by a power of two is exact.
anynpu_dtype summed_as(const Collective& c, int size) {
  const bool exact = c.dtype == ANYNPU_BFLOAT16 && c.reduce == ANYNPU_AVG &&
                     std::has_single_bit(static_cast<unsigned>(size));
  return exact ? c.dtype : widened(c.dtype);
}

}  // namespace

Route CallLauncher::run(const Collective& c, const Context& context) {
  if (plugin_.has(ANYNPU_ANY_LAYOUT) && supports(c)) {
    launch(c, context);
    return Route::kNative;
  }
  if (c.kind == ANYNPU_BARRIER) return barrier(context);
  if (!is_pairwise(c.kind) && total_count(common_parts(c, place())) == 0) return Route::kNative;
  return reduces(c.kind) ? reduce(c, context) : move(c, context);
}

void CallLauncher::launch_packed(const Collective& c, const Context& context) {
  const auto needs_packing = [&](std::span<const Span> parts) {
    return !plugin_.has(ANYNPU_ANY_LAYOUT) && !parts.empty() && !lie_back_to_back(parts, c.dtype);
  };
  const auto inputs = send_parts(c, place());
  const auto outputs = recv_parts(c, place());
  if (!needs_packing(inputs) && !needs_packing(outputs)) return launch(c, context);
  Workspace workspace(context);
  CollectiveCopy packed(c, place());
  if (needs_packing(inputs)) packed.send = scratch_like(inputs, c.dtype, workspace);
  if (needs_packing(outputs)) packed.recv = scratch_like(outputs, c.dtype, workspace);
  copy_parts(packed.send, inputs, c.dtype, context);
  launch(packed.collective(), context);
  copy_parts(outputs, packed.recv, c.dtype, context);
}

Route CallLauncher::barrier(const Context& context) {
  const Collective barrier{.kind = ANYNPU_BARRIER, .dtype = ANYNPU_UINT8};
  if (supports(barrier)) {
    launch(barrier, context);
    return Route::kNative;
  }
  Workspace workspace(context);
  const Span zero{workspace.allocate(sizeof(float)), 1};
  const Collective sum{
      .kind = ANYNPU_ALL_REDUCE, .dtype = ANYNPU_FLOAT32, .send = &zero, .recv = &zero};
  if (!supports(sum)) return staged(context).run(barrier, context);
  set_bytes(context, zero.data, 0, sizeof(float));
  launch(sum, context);
  return Route::kComposed;
}

Route CallLauncher::move(const Collective& c, const Context& context) {
  const CollectiveCopy in_bytes = CollectiveCopy(c, place()).in_bytes();
  const Collective bytes = in_bytes.collective();
  if (supports(c) || supports(bytes)) {
    launch_packed(supports(c) ? c : bytes, context);
    return Route::kNative;
  }
  if (plugin_.comm.transfer == nullptr) return staged(context).run(c, context);

  std::vector<Message> messages;
  for (int peer = 0; peer < size(); ++peer) {
    const Span* out = part_for(c, rank(), peer);
    const Span* in = part_from(c, rank(), peer);
    if (peer == rank()) {
      if (out != nullptr && in != nullptr) copy_parts({in, 1}, {out, 1}, c.dtype, context);
      continue;
    }
    if (out != nullptr)
      messages.push_back({.is_send = 1, .peer = peer, .dtype = c.dtype, .buffer = *out});
    if (in != nullptr) messages.push_back({.peer = peer, .dtype = c.dtype, .buffer = *in});
  }
  communicator_->transfer(call_, messages, context);
  is_call_tracked_ = true;
  return Route::kComposed;
}

Route CallLauncher::reduce(const Collective& c, const Context& context) {
  if (supports(c)) {
    launch_packed(c, context);
    return Route::kNative;
  }
  if (c.dtype == ANYNPU_BOOL && c.reduce != ANYNPU_BXOR) {
    for (const anynpu_dtype dtype : {ANYNPU_UINT8, ANYNPU_INT8}) {
      if (!supports(bools_as(dtype, c))) continue;
      launch_packed(bools_as(dtype, c), context);
      return Route::kComposed;
    }
  }

  // Integers are not averaged from their sum, which may overflow.
  Collective sum = c;
  sum.dtype = summed_as(c, size());
  sum.reduce = ANYNPU_SUM;
  const bool scales = c.reduce == ANYNPU_AVG || c.reduce == ANYNPU_PREMUL_SUM;
  const bool by_sum = scales && !is_integral(c.dtype) && supports(sum, false) && supports(sum);
  std::vector<double> factors;
  if (c.reduce == ANYNPU_PREMUL_SUM && !by_sum) {
    factors = staged(context).host().all_gather<double>({&c.factor, 1}, context.on_host());
  }

  const CollectiveCopy whole(c, place());
  const size_t longest = std::ranges::max(whole.send, {}, &Span::count).count;
  const size_t copies = by_sum ? whole.send.size() : size();
  const size_t step = kScratchBytes / (copies * size_of(by_sum ? sum.dtype : c.dtype));
  Route route = Route::kComposed;
  for (size_t start = 0; start < longest; start += step) {
    const CollectiveCopy piece = whole.piece(start, step);
    route = std::max(
        route, by_sum ? reduce_by_sum(piece, context) : reduce_by_moving(piece, factors, context));
  }
  return route;
}

Route CallLauncher::reduce_by_sum(CollectiveCopy piece, const Context& context) {
  const Collective asked = piece.head;
  const anynpu_dtype wide = summed_as(asked, size());
  const bool premultiplies = asked.reduce == ANYNPU_PREMUL_SUM;
  const std::vector<Span> outputs = piece.recv;
  Workspace workspace(context);
  Route route = Route::kComposed;
  const auto scale = [&](const Tensor& from, const Tensor& to, anynpu_reduce_op how, double by) {
    route = std::max(
        route, by == 1 ? copy(from, to, context) : eltwise({&from, 1}, to, how, {&by, 1}, context));
  };

  if (premultiplies || wide != asked.dtype) {
    const auto scaled = scratch_like(piece.send, wide, workspace);
    for (size_t i = 0; i < scaled.size(); ++i) {
      scale(as_tensor(piece.send[i], asked.dtype), as_tensor(scaled[i], wide), ANYNPU_SUM,
            premultiplies ? asked.factor : 1);
    }
    piece.send = scaled;
  }
  if (wide != asked.dtype && !outputs.empty()) {
    piece.recv[0] = piece.send[asked.kind == ANYNPU_REDUCE_SCATTER ? rank() : 0];
  }
  piece.head.dtype = wide;
  piece.head.reduce = ANYNPU_SUM;
  launch_packed(piece.collective(), context);
  if (!outputs.empty() && (wide != asked.dtype || (!premultiplies && size() > 1))) {
    scale(as_tensor(piece.recv[0], wide), as_tensor(outputs[0], asked.dtype), ANYNPU_AVG,
          premultiplies ? 1 : size());
  }
  return route;
}

// Brings every rank's share to the ranks that need it, and folds them there in rank order.
Route CallLauncher::reduce_by_moving(const CollectiveCopy& piece, std::span<const double> factors,
                                     const Context& context) {
  const anynpu_dtype dtype = piece.head.dtype;
  const bool scatters = piece.head.kind == ANYNPU_REDUCE_SCATTER;
  Workspace workspace(context);
  const auto shares =
      scratch_like(std::vector(size(), piece.send[scatters ? rank() : 0]), dtype, workspace);
  const Route route = move({.kind = scatters ? ANYNPU_ALL_TO_ALL : ANYNPU_ALL_GATHER,
                            .dtype = dtype,
                            .send = piece.send.data(),
                            .recv = shares.data()},
                           context);
  if (piece.recv.empty()) return route;
  std::vector<Tensor> inputs;
  inputs.reserve(shares.size());
  for (const Span& share : shares) inputs.push_back(as_tensor(share, dtype));
  return std::max(route,
                  eltwise(inputs, as_tensor(piece.recv[0], dtype),
                          factors.empty() ? piece.head.reduce : ANYNPU_SUM, factors, context));
}

}  // namespace anynpu::group
