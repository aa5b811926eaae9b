// Products fused with a collective: in libopapi.so in CANN 8, libopapi_transformer.so in CANN 9.
#include <bit>
#include <map>

#include "sim_ascend/sdk/aclnn.h"

namespace sim::cann {
namespace {

enum class Kind { kAllReduce, kReduceScatter, kAllGather };

struct Fused {
  Kind kind;
  View x;
  View w;
  std::optional<View> bias;
  View y;
  std::optional<View> gathered;
  std::shared_ptr<Comm> comm;
};

int most_ranks(Kind kind) {
  switch (chip()) {
    case Chip::kA2:
      return 8;
    case Chip::kA3:
      return kind == Kind::kAllReduce ? 0 : 32;
    case Chip::k950:
      return kind == Kind::kAllGather ? 8 : 64;
    default:
      return 0;
  }
}

void require_sole_communicator(const std::shared_ptr<Comm>& comm) {
  static std::mutex mutex;
  static auto* const users = new std::map<int, std::weak_ptr<Comm>>;
  const std::scoped_lock lock(mutex);
  std::weak_ptr<Comm>& user = (*users)[comm->engine->device()];
  require(user.expired() || user.lock() == comm, "an A2 runs fused operators on one communicator");
  user = comm;
}

void check(const Fused& op, int64_t turn, int64_t stream_mode) {
  const int ranks = op.comm->engine->size();
  require(ranks <= most_ranks(op.kind) && std::has_single_bit<unsigned>(ranks) &&
              (ranks > 1 || op.kind == Kind::kAllReduce),
          "not with this many ranks on this chip", Fault::kUnsupported);
  require(turn == 0 && stream_mode == 1, "expected commTurn 0 and streamMode 1");
  require(is_half(op.x.type) && op.w.type == op.x.type && op.y.type == op.x.type &&
              (!op.bias || op.bias->type == op.x.type),
          "expected one type: float16 or bfloat16");
  require(op.x.shape.size() == 2 && op.x.is_contiguous() && op.y.is_contiguous() &&
              op.w.shape.size() == 2 && (op.w.is_contiguous() || op.w.is_transposed()),
          "expected contiguous matrices, of which x2 may be transposed");
  const int64_t m = op.x.shape[0];
  const int64_t k = op.x.shape[1];
  require(op.kind == Kind::kAllReduce ? k > 0 : k >= 256 && k < 65535, "k is out of range");
  const int64_t rows = op.kind == Kind::kAllGather       ? m * ranks
                       : op.kind == Kind::kReduceScatter ? m / ranks
                                                         : m;
  require(op.w.shape[0] == k && op.y.shape == Dims{rows, op.w.shape[1]} &&
              (op.kind != Kind::kReduceScatter || m % ranks == 0) &&
              (!op.gathered || op.gathered->shape == Dims{rows, k}),
          "the shapes do not fit");
  require(!op.bias || op.kind != Kind::kReduceScatter || chip() == Chip::k950,
          "this chip takes no bias here");
  if (chip() == Chip::kA2) require_sole_communicator(op.comm);
}

std::vector<Buffer> split(const Buffer& whole, int ranks) {
  std::vector<Buffer> parts(ranks);
  const size_t each = whole.size / ranks;
  for (int rank = 0; rank < ranks; ++rank) parts[rank] = whole.part(rank * each, each);
  return parts;
}

void run(const Fused& op, AclStream& stream) {
  const auto comm = op.comm->engine;
  const Tensor x = op.x.tensor();
  const Tensor w = op.w.tensor();
  const Tensor y = op.y.tensor();
  // The transfers are tiled by all three sizes, so the ranks must agree on them.
  Collective collective{.name = std::format("fused operator {} on {} x {} x {}", int(op.kind),
                                            x.shape[0], x.shape[1], w.shape[1]),
                        .type = x.type};
  const auto communicate = [&] {
    stream.communicate(comm, [&](Stream& queue) { comm->enqueue(collective, queue); });
  };
  const auto multiply = [&](const Tensor& a, const std::optional<View>& bias, const Tensor& out) {
    const Matmul how{.addend = bias ? std::optional(bias->tensor()) : std::nullopt};
    stream.enqueue([=] { matmul(how, a, w, out); }, {.flops = matmul_flops(a, out)});
  };

  if (op.kind == Kind::kAllGather) {
    const Tensor all =
        op.gathered ? op.gathered->tensor() : Tensor::scratch(x.type, {y.shape[0], x.shape[1]});
    collective.send.assign(comm->size(), x.buffer);
    collective.recv = split(all.buffer, comm->size());
    communicate();
    return multiply(all, std::nullopt, y);  // the bias is ignored
  }
  // The bias goes into every rank's term.
  const Tensor term = Tensor::scratch(x.type, {x.shape[0], w.shape[1]});
  multiply(x, op.bias, term);
  collective.reduce = Reduce::kSum;
  collective.send = op.kind == Kind::kAllReduce ? std::vector(comm->size(), term.buffer)
                                                : split(term.buffer, comm->size());
  collective.recv = {y.buffer};
  communicate();
}

Launch checked(Fused op, int64_t turn, int64_t stream_mode) {
  check(op, turn, stream_mode);
  return [op = std::move(op)](AclStream& stream) { run(op, stream); };
}

}  // namespace

#define SIM_ACLNN_REDUCING(kind)                                                                   \
  int aclnnMatmul##kind##GetWorkspaceSize(                                                         \
      const void* x, const void* w, const void* bias, const char* group, const char* reduce,       \
      int64_t turn, int64_t stream_mode, const void* y, uint64_t* bytes, void** executor) {        \
    return plan("Matmul" #kind, bytes, executor, [&] {                                             \
      require(std::string_view(&at(reduce)) == "sum", "expected sum");                             \
      return checked({Kind::k##kind, view(x), view(w), optional_view(bias), view(y), std::nullopt, \
                      comm_named(group)},                                                          \
                     turn, stream_mode);                                                           \
    });                                                                                            \
  }                                                                                                \
  SIM_ACLNN_LAUNCH(Matmul##kind)

extern "C" {

SIM_ACLNN_REDUCING(AllReduce)
SIM_ACLNN_REDUCING(ReduceScatter)

int aclnnAllGatherMatmulGetWorkspaceSize(const void* x, const void* w, const void* bias,
                                         const char* group, int64_t gather_index, int64_t turn,
                                         int64_t stream_mode, const void* y, const void* gathered,
                                         uint64_t* bytes, void** executor) {
  return plan("AllGatherMatmul", bytes, executor, [&] {
    require(gather_index == 0, "expected gatherIndex 0");
    const bool skips = count_of(view(gathered).shape) == 0;
    return checked({Kind::kAllGather, view(x), view(w), optional_view(bias), view(y),
                    optional_view(skips ? nullptr : gathered), comm_named(group)},
                   turn, stream_mode);
  });
}
SIM_ACLNN_LAUNCH(AllGatherMatmul)

}  // extern "C"
}  // namespace sim::cann
