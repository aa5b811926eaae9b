// Communicators whose ranks are threads or processes of one host.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "sim_engine/control.h"
#include "sim_engine/stream.h"
#include "sim_engine/tensor.h"

namespace sim {

class Mesh;

// Any collective: send[r] goes to rank r. Without `reduce`, recv[r] gets what rank r sent here.
// With it, recv[0] gets the parts folded in rank order, rounded at each step. Missing parts are
// empty.
struct Collective {
  std::string name;  // ranks must agree on the next five fields, and on each part's size
  Type type = Type::kUInt8;
  size_t count = 0;
  std::optional<Reduce> reduce;
  int root = -1;
  std::vector<Buffer> send;
  std::vector<Buffer> recv;
};

// A send finishes only once its receive has run. The two must agree on type and size.
struct Message {
  bool is_send;
  int peer;
  Type type;
  Buffer buffer;
};

// Methods queue their work and check the caller's side at once. Ranks that disagree, time out or
// lose a peer break the communicator: failure() has the cause and the stream reports it.
// Work on one communicator that is not ordered across its streams is flagged.
class Communicator {
 public:
  static constexpr size_t kIdLength = 32;
  // Printable, and unlike any other.
  static std::string new_id();

  // Blocks until all ranks have come with the same id and size.
  Communicator(const std::string& id, int rank, int size, int device);
  // Ranks that one process drives, rank i on devices[i].
  static std::vector<std::shared_ptr<Communicator>> create_all(std::span<const int> devices);
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;
  ~Communicator();  // aborts, and waits until the work has let go of its buffers

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return size_; }
  [[nodiscard]] int device() const { return device_; }

  void enqueue(Collective collective, Stream& stream);
  // The messages do not block each other. Those to the rank itself pair up in order.
  void transfer(std::vector<Message> messages, Stream& stream);

  // These take device addresses and counts per rank. They refuse overlap outside the usual
  // in-place forms; all_to_all has none.
  void barrier(Stream& stream);
  void broadcast(const void* send, void* recv, size_t count, Type type, int root, Stream& stream);
  void all_reduce(const void* send, void* recv, size_t count, Type type, Reduce op, Stream& stream);
  void reduce(const void* send, void* recv, size_t count, Type type, Reduce op, int root,
              Stream& stream);
  void all_gather(const void* send, void* recv, size_t count, Type type, Stream& stream);
  void reduce_scatter(const void* send, void* recv, size_t count, Type type, Reduce op,
                      Stream& stream);
  void scatter(const void* send, void* recv, size_t count, Type type, int root, Stream& stream);
  void all_to_all(const void* send, void* recv, size_t count, Type type, Stream& stream);

  // The end of the work queued so far. To let a library order its streams by itself, make the
  // stream wait for this before queueing.
  [[nodiscard]] Mark mark() const;
  [[nodiscard]] std::optional<Failure> failure() const;
  // Pending work ends without a result, and without a failure on its stream. Peers lose this rank.
  void abort();

 private:
  void submit(std::function<void()> work, Stream& stream);
  void set_up_links(const std::string& kind, const std::set<int>& peers);
  void run(const Collective& collective);
  void run(const std::vector<Message>& messages);
  void require_rank(int rank) const;
  [[nodiscard]] std::vector<Buffer> parts(const void* address, size_t bytes_each) const;

  int rank_;
  int size_;
  int device_;
  std::unique_ptr<Mesh> mesh_;
  std::unique_ptr<Mesh> link_mesh_;  // with enqueue_blocks
  std::set<std::pair<std::string, int>> links_;
  std::mutex running_;
  mutable std::mutex mutex_;
  std::vector<Mark> marks_;  // the latest on each stream; the last is the newest
  uint64_t queued_ = 0;
  uint64_t finished_ = 0;
  std::optional<Failure> failure_;
};

}  // namespace sim
