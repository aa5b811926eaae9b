#include "group/engine.h"

namespace anynpu {

Error departure_error(int label, anynpu_peer_state state) {
  return departure_error(label, state, /*may_be_cut_off=*/true);
}

}  // namespace anynpu

namespace anynpu::group {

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
