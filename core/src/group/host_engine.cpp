#include "group/host_engine.h"

#include <utility>

#include "anynpu/ops.h"
#include "anynpu/workspace.h"
#include "warn.h"

namespace anynpu::group {
namespace {

// A posted message's callbacks, which free themselves.
struct CompletionAdapter {
  static void finish(void* user, anynpu_status status, const char* error, int32_t peer) {
    const std::unique_ptr<CompletionAdapter> self(static_cast<CompletionAdapter*>(user));
    self->done(peer, status == ANYNPU_OK ? nullptr : std::make_exception_ptr(Error(status, error)));
  }
  static int try_claim(void* user) {
    return static_cast<CompletionAdapter*>(user)->claim() ? 1 : 0;
  }

  MessageDone done;
  Claim claim;
};

}  // namespace

HostEngine::~HostEngine() {
  warn_on_failure([&] { plugin_.check(plugin_.comm.destroy(comm_)); });
}

Route HostEngine::run(const Collective& collective, const Context& context) {
  Workspace workspace(context);
  const anynpu_call call = workspace.call();
  plugin_.check(plugin_.comm.launch(comm_, &collective, &call));
  return Route::kNative;
}

Route HostEngine::run(const Op& op, const Context& context) {
  Op bound = op;
  bound.comm = comm_;
  // The host plugin's answer is the same on all ranks.
  if (!is_native(bound, context))
    return fused_.run(op, agree_on_fused(op, *this, context), context);
  Workspace workspace(context);
  const anynpu_call call = workspace.call();
  plugin_.check(plugin_.ops.launch(&bound, &call));
  return Route::kNative;
}

bool HostEngine::offer(uint64_t key, const Context& context) {
  if (plugin_.comm.offer == nullptr) return false;
  Workspace workspace(context);
  const anynpu_call call = workspace.call();
  int32_t unanimous = 0;
  plugin_.check(plugin_.comm.offer(comm_, key, &call, &unanimous));
  return unanimous != 0;
}

Route HostEngine::post(const Message& message, const Context& context, MessageDone done) {
  post(message, context, std::move(done), nullptr);
  return Route::kNative;
}

void HostEngine::post(const Message& message, const Context& context, MessageDone done,
                      Claim claim) {
  if (plugin_.comm.post == nullptr || plugin_.comm.progress == nullptr) {
    fail(ANYNPU_UNSUPPORTED, "the {} plugin has no messages", plugin_.name);
  }
  auto* posted = new CompletionAdapter{std::move(done), std::move(claim)};
  const anynpu_completion completion{
      .user = posted,
      .done = CompletionAdapter::finish,
      .claim = posted->claim ? CompletionAdapter::try_claim : nullptr};
  const anynpu_status status =
      plugin_.comm.post(comm_, &message, &completion, context.timeout.count());
  if (status != ANYNPU_OK) {
    delete posted;
    plugin_.raise(status);
  }
}

void HostEngine::progress(const std::function<bool()>& finished, Milliseconds at_most) {
  using Finished = std::function<bool()>;
  const auto ask = [](void* user) { return (*static_cast<Finished*>(user))() ? 1 : 0; };
  plugin_.check(
      plugin_.comm.progress(comm_, ask, const_cast<Finished*>(&finished), at_most.count()));
}

void HostEngine::abort(const std::string& reason) noexcept {
  warn_on_failure([&] { plugin_.check(plugin_.comm.abort(comm_, reason.c_str())); });
}

void HostEngine::check_health() { plugin_.check(plugin_.comm.async_error(comm_)); }

std::vector<anynpu_peer_state> HostEngine::peer_states() {
  std::vector states(size(), ANYNPU_PEER_PRESENT);
  for (int peer = 0; peer < size() && plugin_.comm.peer_state != nullptr; ++peer) {
    if (peer != rank()) plugin_.check(plugin_.comm.peer_state(comm_, peer, &states[peer]));
  }
  return states;
}

}  // namespace anynpu::group
