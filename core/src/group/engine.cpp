#include "group/engine.h"

namespace anynpu {

Error departure_error(int label, anynpu_peer_state state) {
  const char* how = state == ANYNPU_PEER_LEFT     ? "has left the group"
                    : state == ANYNPU_PEER_BROKEN ? "has failed"
                                                  : "has exited, was killed or was cut off";
  return {ANYNPU_PEER_FAILED, std::format("rank {} {}", label, how)};
}

}  // namespace anynpu

namespace anynpu::group {
namespace {

std::string with_tag(int64_t tag) { return tag == 0 ? "" : std::format(" with tag {}", tag); }

}  // namespace

void check_interrupt(const Context& context) {
  if (context.interrupted != nullptr && context.interrupted()) {
    fail(ANYNPU_INTERRUPTED, "the wait for other ranks was interrupted");
  }
}

Error to_error(const std::exception_ptr& error) {
  try {
    std::rethrow_exception(error);
  } catch (const Error& known) {
    return {known.status(), known.what()};
  } catch (const std::bad_alloc&) {
    return {ANYNPU_OUT_OF_MEMORY, "out of host memory"};
  } catch (const std::exception& other) {
    return {ANYNPU_INTERNAL, other.what()};
  }
}

void check_fits(anynpu_dtype dtype, size_t bytes, const Message& receive, int sender,
                int receiver) {
  const bool is_too_small = bytes > receive.buffer.count * size_of(receive.dtype);
  if (!is_too_small && dtype == receive.dtype) return;
  fail(ANYNPU_MISMATCH,
       "the ranks disagree: rank {} sent {}[{}]{}; rank {} asked to receive {}[{}]{}", sender,
       name_of(dtype), bytes / size_of(dtype), with_tag(receive.tag), receiver,
       name_of(receive.dtype), receive.buffer.count, is_too_small ? ", which is too small" : "");
}

Error message_timeout(const Message& message, Milliseconds waited, const Place& place) {
  const std::string peer =
      message.peer == ANYNPU_ANY_SOURCE ? "any rank" : name_ranks({&message.peer, 1}, place);
  return {ANYNPU_TIMEOUT,
          std::format("rank {} timed out after {} ms waiting for {} to {} a message{}",
                      place.labels[place.rank], waited.count(), peer,
                      message.is_send != 0 ? "receive" : "send", with_tag(message.tag))};
}

std::vector<Signature> Engine::agree(const Signature& mine, const Context& context) {
  auto all = all_gather<Signature>({&mine, 1}, context);
  check_same_call(all, place());
  return all;
}

void Engine::check_lengths(const Collective& collective, std::span<const Signature> all,
                           const Context& context) {
  if (lengths_agree(all)) return;
  fail_lengths(collective, all_gather<int64_t>(lengths_of(collective, place()), context), place());
}

void Engine::all_gather_bytes(std::span<const std::byte> mine, void* all, const Context& context) {
  const Span send{const_cast<std::byte*>(mine.data()), mine.size()};
  const auto recv = back_to_back(std::vector(size(), send), ANYNPU_UINT8, all);
  run({.kind = ANYNPU_ALL_GATHER, .dtype = ANYNPU_UINT8, .send = &send, .recv = recv.data()},
      context);
}

}  // namespace anynpu::group
