#include "group/staged_engine.h"

#include <utility>

#include "anynpu/staging.h"
#include "anynpu/workspace.h"

namespace anynpu::group {
namespace {

void copy_and_wait(std::span<const Span> to, std::span<const Span> from, anynpu_dtype dtype,
                   const Context& context, anynpu_copy_kind kind) {
  anynpu::copy_and_wait(context, [&] { copy_parts(to, from, dtype, context, kind); });
}

std::vector<Span> allocate_like(std::span<const Span> parts, anynpu_dtype dtype,
                                Workspace& workspace) {
  return back_to_back(parts, dtype, workspace.allocate(total_count(parts) * size_of(dtype)));
}

}  // namespace

Route StagedEngine::run(const Collective& c, const Context& context) {
  const Context on_host = context.on_host();
  if (context.plugin->has(ANYNPU_HOST_MEMORY)) {
    host_->run(c, on_host);
    return Route::kHost;
  }
  Workspace workspace(on_host);
  CollectiveCopy staged(c, place());
  staged.send = allocate_like(staged.send, c.dtype, workspace);
  const bool in_place = c.kind == ANYNPU_ALL_REDUCE;
  staged.recv = in_place ? staged.send : allocate_like(staged.recv, c.dtype, workspace);

  const bool is_source = c.kind == ANYNPU_BROADCAST && c.root == rank();
  copy_and_wait(is_source ? staged.recv : staged.send,
                is_source ? recv_parts(c, place()) : send_parts(c, place()), c.dtype, context,
                ANYNPU_DEVICE_TO_HOST);
  host_->run(staged.collective(), on_host);
  if (!is_source) {
    copy_and_wait(recv_parts(c, place()), staged.recv, c.dtype, context, ANYNPU_HOST_TO_DEVICE);
  }
  return Route::kHost;
}

Route StagedEngine::run(const Op& op, const Context& context) {
  return fused_.run(op, agree_on_fused(op, *host_, context), context);
}

Route StagedEngine::post(const Message& message, const Context& context, MessageDone done) {
  if (context.plugin->has(ANYNPU_HOST_MEMORY)) {
    host_->post(message, context.on_host(), std::move(done));
    return Route::kHost;
  }
  std::call_once(delivery_made_,
                 [&] { delivery_ = std::make_shared<Stream>(*context.plugin, context.device); });
  auto memory = std::make_shared<Workspace>(context.on_host());
  Message staged = message;
  staged.buffer = allocate_like({&message.buffer, 1}, message.dtype, *memory)[0];
  // Also for a receive: a shorter message leaves the rest of the buffer as it was.
  copy_and_wait({&staged.buffer, 1}, {&message.buffer, 1}, message.dtype, context,
                ANYNPU_DEVICE_TO_HOST);
  auto deliver = [message, staged, memory, stream = delivery_, done = std::move(done)](
                     int peer, std::exception_ptr error) {
    try {
      if (!error && message.is_send == 0) {
        copy_and_wait({&message.buffer, 1}, {&staged.buffer, 1}, message.dtype, stream->context(),
                      ANYNPU_HOST_TO_DEVICE);
      }
    } catch (...) {
      error = std::current_exception();
    }
    done(peer, error);
  };
  host_->post(staged, context.on_host(), std::move(deliver));
  return Route::kHost;
}

}  // namespace anynpu::group
