#include "group/plugin_engine.h"

#include <algorithm>
#include <array>
#include <utility>

#include "anynpu/ops.h"
#include "anynpu/workspace.h"

namespace anynpu::group {
namespace {

// A posted message's callbacks, which free themselves.
struct Posted {
  static void finish(void* user, anynpu_status status, const char* error, int32_t peer) {
    const std::unique_ptr<Posted> self(static_cast<Posted*>(user));
    self->done(peer, status == ANYNPU_OK ? nullptr : std::make_exception_ptr(Error(status, error)));
  }
  static int try_claim(void* user) { return static_cast<Posted*>(user)->claim() ? 1 : 0; }

  MessageDone done;
  Claim claim;
};

}  // namespace

PluginEngine::PluginEngine(Place place, const Plugin& plugin, int device, anynpu_comm* comm,
                           std::shared_ptr<Engine> host)
    : Engine(std::move(place)),
      plugin_(plugin),
      device_(device),
      comm_(comm,
            [&plugin, device](anynpu_comm* owned) {
              try {
                const DeviceGuard guard(plugin, device);
                plugin.check(plugin.comm.destroy(owned));
              } catch (const std::exception& error) {
                log(ANYNPU_LOG_WARNING, error.what());
              }
            }),
      supported_(kCollectiveNames.size() * kDtypes.size() * kReduceOpNames.size() * 2) {
  if (host) staged_.emplace(std::move(host));
  if (!plugin.has(ANYNPU_HOST_MEMORY) && size() > 1) watch_.emplace(plugin, device);
  const DeviceGuard guard(plugin, device);
  for (size_t k = 0; k < kCollectiveNames.size(); ++k) {
    const auto kind = static_cast<anynpu_collective_kind>(k);
    for (size_t d = 0; d < kDtypes.size(); ++d) {
      const auto dtype = static_cast<anynpu_dtype>(d);
      for (size_t r = 0; r < (reduces(kind) ? kReduceOpNames.size() : 1); ++r) {
        const auto reduce = static_cast<anynpu_reduce_op>(r);
        if (reduces(kind) && !is_reducible(dtype, reduce)) continue;
        for (const bool uneven : {false, true}) {
          supported_[index_of(kind, dtype, reduce, uneven)] =
              plugin.comm.supports(comm, kind, dtype, reduce, uneven ? 1 : 0) != 0 ? 1 : 0;
        }
      }
    }
  }
}

void PluginEngine::share_capabilities(const Context& host_context) {
  const Span table{supported_.data(), supported_.size()};
  staged().host().run({.kind = ANYNPU_ALL_REDUCE,
                       .dtype = ANYNPU_UINT8,
                       .reduce = ANYNPU_MIN,
                       .send = &table,
                       .recv = &table},
                      host_context);
}

void PluginEngine::share_capabilities(std::span<const std::shared_ptr<PluginEngine>> engines) {
  std::vector<uint8_t> common = engines[0]->supported_;
  for (const auto& engine : engines) {
    std::ranges::transform(common, engine->supported_, common.begin(), std::bit_and());
  }
  for (const auto& engine : engines) engine->supported_ = common;
}

size_t PluginEngine::index_of(anynpu_collective_kind kind, anynpu_dtype dtype,
                              anynpu_reduce_op reduce, bool uneven) {
  const size_t call = (((kind * kDtypes.size()) + dtype) * kReduceOpNames.size()) +
                      (reduces(kind) ? reduce : ANYNPU_SUM);
  return (2 * call) + (uneven ? 1 : 0);
}

bool PluginEngine::supports(const Collective& c, bool uneven) const {
  return supported_[index_of(c.kind, c.dtype, c.reduce, uneven)] != 0;
}

bool PluginEngine::supports(const Collective& c) const {
  return supports(c, c.kind == ANYNPU_ALL_TO_ALL || is_uneven(common_parts(c, place())));
}

StagedEngine& PluginEngine::staged() {
  if (!staged_) fail(ANYNPU_UNSUPPORTED, "the {} plugin does not support this call", plugin_.name);
  return *staged_;
}

void PluginEngine::launch(const Collective& c, const Context& context) {
  Workspace workspace(context);
  const anynpu_call call = workspace.call();
  plugin_.check(plugin_.comm.launch(comm_.get(), &c, &call));
  if (watch_) watch_->note_collective(context.stream);
}

void PluginEngine::launch(const Op& op, const Context& context) {
  Workspace workspace(context);
  const anynpu_call call = workspace.call();
  plugin_.check(plugin_.ops.launch(&op, &call));
  if (watch_) watch_->note_collective(context.stream);
}

Route PluginEngine::run(const Collective& collective, const Context& context) {
  if (!plugin_.has(ANYNPU_ANY_LAYOUT) || !supports(collective)) return compose(collective, context);
  launch(collective, context);
  return Route::kNative;
}

Route PluginEngine::run(const Op& op, const Context& context) {
  Op bound = op;
  bound.comm = comm_.get();
  if (!staged_) {
    // The host plugin finds mismatches by itself, and its answer is the same on all ranks.
    if (!is_native(bound, context)) {
      return fused_.run(op, agree_on_fused(op, false, *this, context), context);
    }
    launch(bound, context);
    return Route::kNative;
  }

  std::array<Tensor, 3> inputs{};
  std::array<bool, 3> needs_copy{};
  for (size_t i = 0; i < op.input_count; ++i) {
    const Tensor& input = op.inputs[i];
    needs_copy[i] = !plugin_.has(ANYNPU_ANY_LAYOUT) && !is_contiguous(input) &&
                    (i != 1 || !is_contiguous(transposed(input)));
    inputs[i] = needs_copy[i] ? contiguous_tensor(nullptr, input.dtype, shape_of(input)) : input;
  }
  bound.inputs = inputs.data();
  const FusedPlan plan = agree_on_fused(op, is_native(bound, context), staged_->host(), context);
  if (!plan.native) return fused_.run(op, plan, context);

  Workspace workspace(context);
  Route route = Route::kNative;
  for (size_t i = 0; i < op.input_count; ++i) {
    if (!needs_copy[i]) continue;
    inputs[i] = workspace.tensor(inputs[i].dtype, shape_of(inputs[i]));
    route = std::max(route, copy(op.inputs[i], inputs[i], context));
  }
  bound.chunks = plan.chunks;
  launch(bound, context);
  return route;
}

bool PluginEngine::offer(uint64_t key, const Context& context) {
  // The plugin would wait in vain for a peer whose collective goes through the host.
  if (staged_ || plugin_.comm.offer == nullptr) return false;
  Workspace workspace(context);
  const anynpu_call call = workspace.call();
  int32_t unanimous = 0;
  plugin_.check(plugin_.comm.offer(comm_.get(), key, &call, &unanimous));
  return unanimous != 0;
}

bool PluginEngine::posts_natively() const {
  return plugin_.comm.post != nullptr && plugin_.comm.progress != nullptr &&
         plugin_.has(ANYNPU_HOST_MEMORY);
}

// Both ends know the tag, but only one knows of "any source": so that can't choose the route.
bool PluginEngine::is_stream_ordered(const Message& message) const {
  return message.tag == 0 && plugin_.comm.transfer != nullptr && !plugin_.has(ANYNPU_HOST_MEMORY);
}

void PluginEngine::transfer(std::span<const Message> messages, const Context& context) {
  if (plugin_.comm.transfer == nullptr) Engine::transfer(messages, context);
  for (const Message& message : messages) {
    message_balance_ += message.is_send != 0 ? pair_hash(rank(), message.peer, 0)
                                             : -pair_hash(message.peer, rank(), 0);
  }
  launch_transfer(messages, context);
}

void PluginEngine::launch_transfer(std::span<const Message> messages, const Context& context) {
  std::vector<Message> remote;
  if (!plugin_.has(ANYNPU_ANY_LAYOUT)) {
    std::vector<Span> own_sends;
    std::vector<Span> own_receives;
    for (Message message : messages) {
      message.buffer = as_bytes(message.buffer, message.dtype);
      message.dtype = ANYNPU_UINT8;
      if (message.peer == rank()) {
        (message.is_send != 0 ? own_sends : own_receives).push_back(message.buffer);
      } else if (message.buffer.count != 0) {
        remote.push_back(message);
      }
    }
    copy_parts(own_receives, own_sends, ANYNPU_UINT8, context);
    messages = remote;
  }
  if (messages.empty()) return;
  Workspace workspace(context);
  const anynpu_call call = workspace.call();
  const auto launch = [&] {
    plugin_.check(plugin_.comm.transfer(comm_.get(), messages.data(), messages.size(), &call));
  };
  watch_ ? watch_->watch_transfer(messages, context.stream, launch) : launch();
}

Route PluginEngine::post(const Message& message, const Context& context, MessageDone done) {
  if (!posts_natively()) return staged().post(message, context, std::move(done));
  post_natively(message, context, std::move(done), nullptr);
  return Route::kNative;
}

void PluginEngine::post_natively(const Message& message, const Context& context, MessageDone done,
                                 Claim claim) {
  auto* posted = new Posted{std::move(done), std::move(claim)};
  const anynpu_completion completion{
      .user = posted, .done = Posted::finish, .claim = posted->claim ? Posted::try_claim : nullptr};
  const anynpu_status status =
      plugin_.comm.post(comm_.get(), &message, &completion, context.timeout.count());
  if (status != ANYNPU_OK) {
    delete posted;
    plugin_.raise(status);
  }
}

void PluginEngine::progress(const std::function<bool()>& finished, Milliseconds at_most) {
  if (!posts_natively()) return staged().progress(finished, at_most);
  using Finished = std::function<bool()>;
  const auto ask = [](void* user) { return (*static_cast<Finished*>(user))() ? 1 : 0; };
  plugin_.check(
      plugin_.comm.progress(comm_.get(), ask, const_cast<Finished*>(&finished), at_most.count()));
}

void PluginEngine::abort(const std::string& reason) noexcept {
  // The host's side first: it tells the peers why, which a device's SDK can't.
  if (staged_) staged_->abort(reason);
  try {
    const DeviceGuard guard(plugin_, device_);
    plugin_.check(plugin_.comm.abort(comm_.get(), reason.c_str()));
  } catch (const std::exception& error) {
    log(ANYNPU_LOG_WARNING, error.what());
  }
}

void PluginEngine::check_health() {
  if (staged_) staged_->check_health();
  const DeviceGuard guard(plugin_, device_);
  plugin_.check(plugin_.comm.async_error(comm_.get()));
  if (!watch_) return;
  if (const auto deserter = watch_->deserter(staged().host().departed_ranks())) {
    fail(ANYNPU_PEER_FAILED, "rank {} has left the group", place().labels[*deserter]);
  }
}

// Nobody sends with this tag, so each receive ends when its peer goes; with a claim, it fails
// alone.
std::vector<int> PluginEngine::departed_ranks() {
  std::call_once(listening_, [&] {
    for (int peer = 0; peer < size(); ++peer) {
      if (peer == rank()) continue;
      post_natively(
          {.peer = peer, .tag = INT32_MIN}, {.timeout = kLongestTimeout},
          [this, peer](int, const std::exception_ptr&) { departed_.add(peer); },
          [] { return false; });
    }
  });
  return departed_.list();
}

}  // namespace anynpu::group
