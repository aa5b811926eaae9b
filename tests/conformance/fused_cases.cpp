// The three ops that fuse a matmul with a collective.
#include "target.h"

namespace anynpu::conformance {
namespace {

struct FusedCase {
  anynpu_op_kind kind;
  anynpu_dtype dtype;
  int64_t rows = 5;  // for each rank
  int64_t k = 256;
  int64_t n = 8;
  bool has_bias = false;
  anynpu_reduce_op op = ANYNPU_SUM;
  int chunks = 0;
  Layout x_layout = Layout::kContiguous;
  Layout w_layout = Layout::kContiguous;
  bool ragged = false;  // the extent that may differ between ranks does
};

void check_case(Target& target, const FusedCase& spec) {
  const bool gathers = spec.kind == ANYNPU_OP_ALL_GATHER_MATMUL;
  const anynpu_dtype dtype = spec.dtype;
  const int me = target.rank;
  const int64_t all_rows = spec.rows * target.size;
  const int64_t m = gathers ? spec.rows : all_rows;
  const int64_t n = spec.n + (spec.ragged && gathers ? 3 * me : 0);
  const auto k_of = [&](int rank) { return spec.ragged && !gathers ? spec.k * rank : spec.k; };
  const auto x_of = [&](int rank) { return random_values(dtype, m * k_of(rank), rank); };
  const auto w_of = [&](int rank) { return random_values(dtype, k_of(rank) * n, 1000 + rank); };

  Expected expected{Values(all_rows * n), Values(all_rows * n)};
  Values gathered;
  for (int rank = 0; rank < target.size; ++rank) {
    const Values x = x_of(rank);
    gathered.insert(gathered.end(), x.begin(), x.end());
    if (gathers) continue;
    const Expected partial = product(x, w_of(rank), m, k_of(rank), n, dtype);
    accumulate(expected, partial, spec.op == ANYNPU_AVG ? Number{1} / target.size : 1, dtype);
    // A device may round after each rank, in any order.
    for (size_t i = 0; i < partial.values.size(); ++i) {
      expected.slack[i] += target.size * epsilon(dtype) / 2 * std::abs(partial.values[i]);
    }
  }
  if (gathers)
    accumulate(expected, product(gathered, w_of(me), all_rows, spec.k, n, dtype), 1, dtype);

  Arena& arena = target.fresh_arena();
  std::vector inputs{arena.tensor(dtype, {m, k_of(me)}, x_of(me), spec.x_layout),
                     arena.tensor(dtype, {k_of(me), n}, w_of(me), spec.w_layout)};
  if (spec.has_bias) {
    Values bias = random_values(dtype, n, 7);
    for (Number& value : bias) value *= 16;  // so that counting it twice stands out
    inputs.push_back(arena.tensor(
        dtype, {n}, bias, spec.x_layout == Layout::kGaps ? Layout::kGaps : Layout::kContiguous));
    accumulate(expected, {bias}, 1, dtype);
  }
  const bool scatters = spec.kind == ANYNPU_OP_MATMUL_REDUCE_SCATTER;
  for (Values* all : {&expected.values, &expected.slack}) {
    if (scatters) all->erase(all->begin(), all->begin() + (me * spec.rows * n));
  }
  std::vector outputs{arena.tensor(dtype, {scatters ? spec.rows : all_rows, n})};
  arena.expect(outputs[0], expected);
  if (gathers)
    arena.expect(outputs.emplace_back(arena.tensor(dtype, {all_rows, spec.k})), {gathered});
  Op op = make_op(spec.kind, inputs, outputs, spec.op);
  op.chunks = spec.chunks;
  arena.run([&] { target.run(op); });
}

// Rank 0's product is 2^16 plus the group's size, and the last rank's is -2^16. The average keeps
// a device's own fused op away, which sums in float16.
void check_cancellation(Target& target, anynpu_op_kind kind) {
  const int64_t rows = target.size;
  const Number sign = target.rank == 0 ? 1 : target.rank == target.size - 1 ? -1 : 0;
  Arena& arena = target.fresh_arena();
  const Tensor row = arena.tensor(ANYNPU_FLOAT16, {2}, {256, 1});
  const std::array inputs{
      broadcast_to(row, Shape{rows, 2}),
      arena.tensor(ANYNPU_FLOAT16, {2, 1}, {256 * sign, target.rank == 0 ? Number(rows) : 0})};
  const Tensor y =
      arena.tensor(ANYNPU_FLOAT16, {kind == ANYNPU_OP_MATMUL_ALL_REDUCE ? rows : 1, 1});
  arena.expect(y, {Values(element_count(y), 1)});
  arena.run([&] { target.run(make_op(kind, inputs, {&y, 1}, ANYNPU_AVG)); });
}

}  // namespace

void check_fused(Section& section, Target& target) {
  const auto check = [&](const std::string& what, const FusedCase& spec) {
    section.check(std::format("{} {} {}x{}x{}{}", name_of(spec.kind), name_of(spec.dtype),
                              spec.rows, spec.k, spec.n, what),
                  [&] { check_case(target, spec); });
  };
  for (const anynpu_op_kind kind : {ANYNPU_OP_MATMUL_ALL_REDUCE, ANYNPU_OP_MATMUL_REDUCE_SCATTER,
                                    ANYNPU_OP_ALL_GATHER_MATMUL}) {
    if (kind != ANYNPU_OP_ALL_GATHER_MATMUL && target.size > 1 && target.takes_any_layout()) {
      section.check(std::format("{} float16, products that overflow and cancel", name_of(kind)),
                    [&] { check_cancellation(target, kind); });
    }
    for (const anynpu_dtype dtype : kMatmulDtypes) {
      check("", {kind, dtype});
      check(", bias", {.kind = kind, .dtype = dtype, .has_bias = true});
      if (dtype != ANYNPU_BFLOAT16 && dtype != ANYNPU_FLOAT32) continue;
      check("", {kind, dtype, 1, 1, 1});
      check("", {kind, dtype, 0, 3, 5});
      check("", {kind, dtype, 3, 5, 0});
      check(", bias", {kind, dtype, 3, 0, 5, true});
      check(", bias, 4 chunks", {.kind = kind,
                                 .dtype = dtype,
                                 .rows = 11,
                                 .k = 33,
                                 .n = 17,
                                 .has_bias = true,
                                 .chunks = 4});
      check(", w transposed", {.kind = kind, .dtype = dtype, .w_layout = Layout::kTransposed});
      check(
          ", offset",
          {.kind = kind, .dtype = dtype, .x_layout = Layout::kOffset, .w_layout = Layout::kOffset});
      if (kind != ANYNPU_OP_ALL_GATHER_MATMUL) {
        check(", bias, AVG", {.kind = kind, .dtype = dtype, .has_bias = true, .op = ANYNPU_AVG});
      }
      if (!target.takes_any_layout()) continue;
      check(", x transposed", {.kind = kind, .dtype = dtype, .x_layout = Layout::kTransposed});
      check(", bias, with gaps, 2 chunks", {.kind = kind,
                                            .dtype = dtype,
                                            .has_bias = true,
                                            .chunks = 2,
                                            .x_layout = Layout::kGaps,
                                            .w_layout = Layout::kGaps});
      check(", ragged", {.kind = kind, .dtype = dtype, .ragged = true});
    }
  }
}

}  // namespace anynpu::conformance
