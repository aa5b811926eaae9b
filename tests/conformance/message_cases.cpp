// Sends and receives.
#include "target.h"

namespace anynpu::conformance {
namespace {

// One rank's batch. A message's bytes follow from its sender and a number that both ends know.
class Batch {
 public:
  explicit Batch(Target& target) : arena(target.fresh_arena()), rank_(target.rank) {}

  void send(int to, int64_t bytes, int number, int tag = 0) {
    add(1, to, tag, arena.tensor(ANYNPU_UINT8, {bytes}, contents(rank_, bytes, number)));
  }
  void receive(int from, int64_t bytes, int number, int tag = 0, bool names_source = true) {
    const Tensor buffer = arena.tensor(ANYNPU_UINT8, {bytes}, Layout::kOffset);
    arena.expect(buffer, {contents(from, bytes, number)});
    add(0, names_source ? from : ANYNPU_ANY_SOURCE, tag, buffer);
  }

  Arena& arena;
  std::vector<Message> messages;

 private:
  static Values contents(int sender, int64_t bytes, int number) {
    return random_values(ANYNPU_UINT8, bytes, (sender * 1000) + number);
  }
  void add(int32_t is_send, int peer, int tag, const Tensor& buffer) {
    messages.push_back({is_send, peer, tag, ANYNPU_UINT8, {buffer.data, extent_bytes(buffer)}});
  }

  int rank_;
};

}  // namespace

void check_messages(Section& section, Target& target) {
  const int next = (target.rank + 1) % target.size;
  const int previous = (target.rank + target.size - 1) % target.size;
  if (target.size == 1 && !target.takes_any_layout()) return;

  for (const int64_t bytes : {0, 1, 4099, 300'007}) {
    if (bytes == 0 && !target.takes_any_layout()) continue;
    section.check(std::format("a ring of {} bytes, sends first", bytes), [&] {
      Batch batch(target);
      batch.send(next, bytes, 0);
      batch.receive(previous, bytes, 0);
      batch.arena.run([&] { target.exchange(batch.messages); });
    });
  }
  section.check("messages match in order", [&] {
    if (!target.takes_any_layout()) throw Unsupported{};
    Batch batch(target);
    for (int i = 0; i < 5; ++i) batch.receive(previous, 100 + (i % 2 * 20'000), i);
    for (int i = 0; i < 5; ++i) batch.send(next, 100 + (i % 2 * 20'000), i);
    batch.arena.run([&] { target.exchange(batch.messages); });
  });
  section.check("messages match by tag", [&] {
    Batch batch(target);
    for (int tag = 1; tag <= 4; ++tag) batch.send(next, 100 + (tag % 2 * 100'000), tag, tag);
    for (int tag = 4; tag >= 1; --tag) batch.receive(previous, 100 + (tag % 2 * 100'000), tag, tag);
    batch.arena.run([&] { target.post(batch.messages); });
  });
  section.check("a receive from any source", [&] {
    Batch batch(target);
    batch.receive(previous, 100, 0, 7, false);
    batch.send(next, 100, 0, 7);
    int source = -1;
    batch.arena.run([&] { source = target.post(batch.messages)[0]; });
    require(source == previous, "the source is {}; expected {}", source, previous);
  });
}

}  // namespace anynpu::conformance
