#include "group/fused.h"

#include <algorithm>
#include <array>
#include <future>

#include "anynpu/ops.h"
#include "anynpu/partial_bias.h"
#include "anynpu/workspace.h"

namespace anynpu::group {
namespace {

// By default a chunk is big enough for a matmul and a link to run at full speed, and eight of them
// hide seven eighths of the shorter of the two.
constexpr int64_t kMinChunkRows = 64;
constexpr int64_t kMinChunkBytes = 256 << 10;
constexpr int64_t kDefaultChunks = 8;
// On the host each chunk costs a thread and a meeting of all ranks.
constexpr int64_t kMinHostChunkBytes = 8 << 20;
// Less than this is not worth a second collective.
constexpr int64_t kMinSharedValues = 256 << 10;
// Bounds the extra memory, also against the caller's `chunks`.
constexpr int64_t kMaxChunkBytes = 32 << 20;

int64_t rows_per_chunk(int64_t rows, int64_t row_bytes, const FusedPlan& plan) {
  int64_t chunks = plan.chunks;
  const int64_t least_bytes = plan.on_host ? kMinHostChunkBytes : kMinChunkBytes;
  if (chunks == 0) {
    chunks = std::clamp(std::min(rows / kMinChunkRows, rows * row_bytes / least_bytes), int64_t{1},
                        kDefaultChunks);
  }
  const int64_t most = std::max<int64_t>(kMaxChunkBytes / std::max<int64_t>(row_bytes, 1), 1);
  return std::clamp(ceil_div(rows, chunks), int64_t{1}, most);
}

Span span_of(const Tensor& t) { return {t.data, static_cast<size_t>(element_count(t))}; }

Route matmul(const Tensor& x, const Tensor& w, const Tensor* bias, const Tensor& y,
             const Context& context) {
  std::array inputs{x, w, bias != nullptr ? *bias : Tensor{}};
  // A repeated row goes as a vector, which more devices can convert.
  if (Tensor& rows = inputs[2]; rows.dims == 2 && rows.strides[0] == 0) {
    rows = {rows.data, rows.dtype, 1, {rows.shape[1]}, {rows.strides[1]}};
  }
  return run_step(make_op(ANYNPU_OP_MATMUL, std::span(inputs).first(bias ? 3 : 2), {&y, 1}),
                  context);
}

// On every plugin: a partial product may overflow a half type although the sum does not.
bool keeps_float32_partials(const Op& op) {
  return is_half(op.inputs[0].dtype) && op.kind != ANYNPU_OP_ALL_GATHER_MATMUL;
}

// One call of a fused op. Its rows are cut in chunks; in the scatter and gather forms a chunk takes
// the same rows of every rank's block.
class Pipeline {
 public:
  Pipeline(CollectiveRunner& engine, const Op& op, const FusedPlan& plan, const Context& context,
           anynpu_stream* compute_stream)
      : engine_(engine),
        op_(op),
        context_(context),
        compute_stream_(compute_stream),
        workspace_(context),
        x_(op.inputs[0]),
        w_(op.inputs[1]),
        y_(op.outputs[0]),
        gathers_(op.kind == ANYNPU_OP_ALL_GATHER_MATMUL),
        dtype_(keeps_float32_partials(op) ? ANYNPU_FLOAT32 : x_.dtype),
        blocks_(op.kind == ANYNPU_OP_MATMUL_ALL_REDUCE ? 1 : engine.size()),
        rows_(gathers_ ? x_.shape[0] : y_.shape[0]),
        columns_(gathers_ ? x_.shape[1] : y_.shape[1]),
        chunk_rows_(rows_per_chunk(
            rows_, blocks_ * columns_ * static_cast<int64_t>(size_of(dtype_)), plan)),
        gathers_rounded_(plan.on_host && blocks_ == 1 && dtype_ != y_.dtype &&
                         chunk_rows_ * columns_ >= kMinSharedValues) {}

  Route run() {
    const int64_t chunks = ceil_div(rows_, chunk_rows_);
    if (chunks == 0) return Route::kComposed;
    prepare(chunks);
    // Step i communicates chunk i while the next is computed or, when gathering, the one before.
    const int64_t lead = gathers_ ? -1 : 1;
    if (!gathers_) note(compute(0, context_));
    for (int64_t i = 0; i < chunks; ++i) {
      if (i + lead < 0 || i + lead == chunks) {
        note(communicate(i, context_));
      } else if (compute_stream_ != nullptr) {
        overlap_on_streams(i + lead, i);
      } else {
        overlap_on_threads(i + lead, i);
      }
    }
    if (gathers_) note(compute(chunks - 1, context_));
    return route_;
  }

 private:
  void note(Route route) { route_ = std::max(route_, route); }

  void prepare(int64_t chunks) {
    if (gathers_) {
      if (is_contiguous(x_)) return;
      const Tensor own = slice(op_.outputs[1], 0, engine_.rank() * rows_, rows_);
      note(copy(x_, own, context_));
      x_ = own;
      return;
    }
    if (blocks_ > 1 || dtype_ != y_.dtype) {
      for (int64_t i = 0; i < std::min<int64_t>(chunks, 2); ++i) {
        scratch_.push_back(workspace_.tensor(dtype_, std::array{blocks_ * chunk_rows_, columns_}));
      }
    }
    if (const Tensor* bias = bias_of(op_); bias != partial_bias_of(op_)) {
      bias_ = dtype_ == bias->dtype ? *bias : workspace_.tensor(dtype_, shape_of(*bias));
      if (dtype_ != bias->dtype) note(copy(*bias, *bias_, context_));
    }
  }

  [[nodiscard]] int64_t rows_in(int64_t chunk) const {
    return std::min(chunk_rows_, rows_ - (chunk * chunk_rows_));
  }
  [[nodiscard]] Tensor rows_of(const Tensor& t, int64_t block, int64_t chunk) const {
    return slice(t, 0, (block * rows_) + (chunk * chunk_rows_), rows_in(chunk));
  }
  [[nodiscard]] Tensor partial(int64_t block, int64_t chunk) const {
    if (scratch_.empty()) return rows_of(y_, 0, chunk);
    return slice(scratch_[chunk % 2], 0, block * rows_in(chunk), rows_in(chunk));
  }

  [[nodiscard]] Route compute(int64_t chunk, const Context& context) const {
    const Tensor& x = gathers_ ? op_.outputs[1] : x_;
    const Tensor* bias = gathers_ ? bias_of(op_) : partial_bias_of(op_);
    if (chunk_rows_ == rows_)
      return matmul(x, w_, bias, scratch_.empty() ? y_ : scratch_[0], context);
    Route route = Route::kNative;
    for (int64_t block = 0; block < blocks_; ++block) {
      const Tensor y = gathers_ ? rows_of(y_, block, chunk) : partial(block, chunk);
      const Tensor term = bias != nullptr && !gathers_ ? rows_of(*bias, block, chunk) : Tensor{};
      route = std::max(
          route, matmul(rows_of(x, block, chunk), w_, term.dims == 2 ? &term : bias, y, context));
    }
    return route;
  }

  [[nodiscard]] Route communicate(int64_t chunk, const Context& context) const {
    std::vector<Span> parts;
    parts.reserve(blocks_);
    for (int64_t block = 0; block < blocks_; ++block) {
      parts.push_back(
          span_of(gathers_ ? rows_of(op_.outputs[1], block, chunk) : partial(block, chunk)));
    }
    if (gathers_) {
      const Span own = span_of(rows_of(x_, 0, chunk));
      return engine_.run(
          {.kind = ANYNPU_ALL_GATHER, .dtype = dtype_, .send = &own, .recv = parts.data()},
          context);
    }
    const Tensor y = rows_of(y_, 0, chunk);
    const Tensor sum = dtype_ == y.dtype ? y : partial(blocks_ > 1 ? engine_.rank() : 0, chunk);
    if (gathers_rounded_) return reduce_in_shares(sum, y, context);
    return reduce(blocks_ > 1 ? ANYNPU_REDUCE_SCATTER : ANYNPU_ALL_REDUCE, parts, sum, y, context);
  }

  // Reduces the parts into `sum`, and rounds that into `y` with the bias.
  [[nodiscard]] Route reduce(anynpu_collective_kind kind, const std::vector<Span>& parts,
                             const Tensor& sum, const Tensor& y, const Context& context) const {
    const Span result = span_of(sum);
    const Route route = engine_.run({.kind = kind,
                                     .dtype = dtype_,
                                     .reduce = op_.reduce,
                                     .send = parts.data(),
                                     .recv = &result},
                                    context);
    if (bias_) {
      const std::array terms{sum, broadcast_to(*bias_, shape_of(sum))};
      return std::max(route, eltwise(terms, y, ANYNPU_SUM, {}, context));
    }
    return dtype_ == y.dtype ? route : std::max(route, copy(sum, y, context));
  }

  // An all-reduce in which each rank rounds a share of the rows, so that only half types come back.
  [[nodiscard]] Route reduce_in_shares(const Tensor& sum, const Tensor& y,
                                       const Context& context) const {
    const auto share = [&](const Tensor& t, int rank) {
      const int64_t first = t.shape[0] * rank / engine_.size();
      return slice(t, 0, first, (t.shape[0] * (rank + 1) / engine_.size()) - first);
    };
    std::vector<Span> partials;
    std::vector<Span> results;
    for (int rank = 0; rank < engine_.size(); ++rank) {
      partials.push_back(span_of(share(sum, rank)));
      results.push_back(span_of(share(y, rank)));
    }
    const int me = engine_.rank();
    const Route route =
        reduce(ANYNPU_REDUCE_SCATTER, partials, share(sum, me), share(y, me), context);
    return std::max(route, engine_.run({.kind = ANYNPU_ALL_GATHER,
                                        .dtype = y.dtype,
                                        .send = &results[me],
                                        .recv = results.data()},
                                       context));
  }

  void overlap_on_streams(int64_t computed, int64_t communicated) {
    Context side = context_;
    side.stream = compute_stream_;
    wait_for(side, context_.stream);
    try {
      note(compute(computed, side));
      note(communicate(communicated, context_));
    } catch (...) {
      join_after_failure(side);  // before the workspace goes
      throw;
    }
    wait_for(context_, side.stream);
  }

  void join_after_failure(const Context& side) const {
    try {
      wait_for(context_, side.stream);
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): both streams' work is being dropped
    }
  }

  // The matmul stays on the caller's thread, which has the team of compute threads.
  void overlap_on_threads(int64_t computed, int64_t communicated) {
    Context side = context_;
    side.threads = 1;
    side.interrupted = nullptr;
    auto communication = std::async(std::launch::async, [&] {
      const DeviceGuard guard(side);
      return communicate(communicated, side);
    });
    try {
      note(compute(computed, context_));
      while (communication.wait_for(kPollInterval) != std::future_status::ready) {
        check_interrupt(context_);
      }
    } catch (const std::exception& error) {
      engine_.abort(error.what());  // ends the other thread's wait
      throw;
    }
    note(communication.get());
  }

  CollectiveRunner& engine_;
  const Op& op_;
  const Context& context_;
  anynpu_stream* compute_stream_;
  Workspace workspace_;
  Tensor x_;
  const Tensor& w_;
  const Tensor& y_;
  bool gathers_;
  anynpu_dtype dtype_;  // of what is communicated
  int64_t blocks_;
  int64_t rows_;  // of one block
  int64_t columns_;
  int64_t chunk_rows_;
  bool gathers_rounded_;
  std::vector<Tensor> scratch_;
  std::optional<Tensor> bias_;
  Route route_ = Route::kComposed;
};

}  // namespace

FusedPlan agree_on_fused(const Op& op, Engine& host, const Context& context) {
  FusedPlan plan{.on_host = context.plugin->has(ANYNPU_HOST_MEMORY), .chunks = op.chunks};
  Signature mine = signature_of(op);
  mine.notes = {plan.on_host ? 1U : 0U, static_cast<uint64_t>(op.chunks)};
  for (const Signature& theirs : host.agree(mine, context.on_host())) {
    plan.on_host = plan.on_host && theirs.notes[0] != 0;
    plan.chunks = std::max(plan.chunks, static_cast<int>(theirs.notes[1]));
  }
  return plan;
}

Route FusedComposer::run(const Op& op, const FusedPlan& plan, const Context& context) {
  if (engine_.size() == 1) {
    const Route copied =
        op.output_count > 1 ? copy(op.inputs[0], op.outputs[1], context) : Route::kNative;
    return std::max({Route::kComposed, copied,
                     matmul(op.inputs[0], op.inputs[1], bias_of(op), op.outputs[0], context)});
  }
  if (!compute_stream_ && !context.plugin->has(ANYNPU_HOST_MEMORY)) {
    compute_stream_.emplace(*context.plugin, context.device);
  }
  return Pipeline(engine_, op, plan, context, compute_stream_ ? compute_stream_->handle() : nullptr)
      .run();
}

}  // namespace anynpu::group
