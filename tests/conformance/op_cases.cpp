// The samples of every op, and more cases of copy, fill, eltwise and matmul.
#include <cmath>

#include "anynpu/ops.h"
#include "target.h"

namespace anynpu::conformance {
namespace {

constexpr std::array kLayouts{Layout::kContiguous, Layout::kOffset, Layout::kTransposed,
                              Layout::kGaps};
const Shape kShape{3, 5, 37};
constexpr size_t kCount = size_t{3} * 5 * 37;

void check_sample(Target& target, const Sample& sample) {
  Arena& arena = target.fresh_arena();
  std::vector<Tensor> inputs;
  inputs.reserve(sample.inputs.size());
  for (const auto& [dtype, shape, values, by_columns] : sample.inputs) {
    inputs.push_back(
        arena.tensor(dtype, shape, values, by_columns ? Layout::kTransposed : Layout::kContiguous));
  }
  std::vector<std::byte> unused(SampleCall::kBytes);  // the arena holds the tensors, with guards
  const SampleCall call(sample, unused.data());
  std::vector<Tensor> outputs;
  for (const Expected& expected : call.expected()) {
    const Tensor& like = call.op().outputs[outputs.size()];
    arena.expect(
        outputs.emplace_back(arena.tensor(like.dtype, {like.shape, like.shape + like.dims})),
        expected);
  }
  Op op = call.op();
  op.inputs = inputs.data();
  op.outputs = outputs.data();
  arena.run([&] { target.run(op); });
}

void check_copy(Target& target, anynpu_dtype from, Layout from_layout, anynpu_dtype to,
                Layout to_layout) {
  Values values = from == to || !(is_integral(from) || is_integral(to))
                      ? random_values(from, kCount, 2)
                      : small_values(ANYNPU_UINT8, ANYNPU_SUM, kCount, 0, 2);
  for (Number& value : values) value = rounded(value, from);
  Arena& arena = target.fresh_arena();
  const Tensor input = arena.tensor(from, kShape, values, from_layout);
  const Tensor output = arena.tensor(to, kShape, to_layout);
  target.check(make_op(ANYNPU_OP_COPY, {&input, 1}, {&output, 1}));
}

void check_copies_and_fills(Section& section, Target& target) {
  constexpr std::array kTypes{ANYNPU_BOOL,    ANYNPU_UINT8,    ANYNPU_INT32,   ANYNPU_INT64,
                              ANYNPU_FLOAT16, ANYNPU_BFLOAT16, ANYNPU_FLOAT32, ANYNPU_FLOAT64};
  for (const anynpu_dtype dtype : kTypes) {
    for (const anynpu_dtype to : kTypes) {
      section.check(std::format("copy {} to {}", name_of(dtype), name_of(to)), [&] {
        check_copy(target, dtype, Layout::kContiguous, to, Layout::kContiguous);
      });
    }
    for (const Layout layout : kLayouts) {
      const std::string what = std::format("{}, {}", name_of(dtype), name_of(layout));
      section.check("copy from " + what,
                    [&] { check_copy(target, dtype, layout, dtype, Layout::kContiguous); });
      section.check("copy to " + what,
                    [&] { check_copy(target, dtype, Layout::kGaps, dtype, layout); });
      section.check("fill " + what, [&] {
        const Number value = random_values(dtype, 1, 3)[0];
        alignas(8) std::array<std::byte, 8> element{};
        encode(value, dtype, element.data());
        Arena& arena = target.fresh_arena();
        const Tensor output = arena.tensor(dtype, kShape, layout);
        Op op = make_op(ANYNPU_OP_FILL, {}, {&output, 1});
        op.value = element.data();
        arena.expect_reference(op);
        arena.run([&] {
          target.run(op);
          element.fill(std::byte{0xFF});  // it lives for the call only
        });
      });
    }
  }
}

struct EltwiseCase {
  anynpu_dtype dtype;
  anynpu_reduce_op op = ANYNPU_SUM;
  int inputs = 2;
  std::vector<double> weights;
  anynpu_dtype output_dtype = dtype;
  Layout layout = Layout::kContiguous;
  bool in_place = false;
  bool broadcasts = false;  // the last input is one row
  std::function<void(std::vector<Values>&)> edit;
};

void check_eltwise(Target& target, const EltwiseCase& spec) {
  std::vector<Values> values;
  values.reserve(spec.inputs);
  for (int i = 0; i < spec.inputs; ++i)
    values.push_back(small_values(spec.dtype, spec.op, kCount, i, 4));
  if (spec.edit) spec.edit(values);
  Arena& arena = target.fresh_arena();
  std::vector<Tensor> inputs;
  inputs.reserve(values.size());
  for (const Values& input : values)
    inputs.push_back(arena.tensor(spec.dtype, kShape, input, spec.layout));
  if (spec.broadcasts) {
    inputs.back() = broadcast_to(arena.tensor(spec.dtype, {kShape[2]}, values.back()), kShape);
  }
  const Tensor output = spec.in_place ? inputs.back() : arena.tensor(spec.output_dtype, kShape);
  target.check(make_op(ANYNPU_OP_ELTWISE, inputs, {&output, 1}, spec.op, spec.weights));
}

void check_eltwises(Section& section, Target& target) {
  const auto check = [&](const std::string& what, const EltwiseCase& spec) {
    section.check(std::format("eltwise {} of {} {}{}", name_of(spec.op), spec.inputs,
                              name_of(spec.dtype), what),
                  [&] { check_eltwise(target, spec); });
  };
  for (const auto& [dtype, op] : all_reductions()) {
    for (const int inputs : {2, 3}) {
      if (op != ANYNPU_PREMUL_SUM) check("", {dtype, op, inputs});
    }
  }
  for (const anynpu_dtype dtype : kMatmulDtypes) {
    check(", weighted", {.dtype = dtype, .inputs = 1, .weights = {0.25}});
    check(", weighted", {.dtype = dtype, .weights = {1, -0.5}});
    check(", weighted", {.dtype = dtype, .inputs = 4, .weights = {2, 0, -1, 0.5}});
    check("", {.dtype = dtype, .inputs = 35});
    check(", in place", {.dtype = dtype, .in_place = true});
    check(", in place", {.dtype = dtype, .inputs = 3, .in_place = true});
    check(", broadcast", {.dtype = dtype, .broadcasts = true});
    check(", to float32", {.dtype = dtype, .output_dtype = ANYNPU_FLOAT32});
    check(", to bfloat16", {.dtype = dtype, .output_dtype = ANYNPU_BFLOAT16});
    for (const Layout layout : kLayouts) {
      check(std::format(", {}", name_of(layout)), {.dtype = dtype, .layout = layout});
    }
    const auto add_nans = [](std::vector<Values>& values) { values[0][1] = values[1][40] = NAN; };
    check(", with NaN", {.dtype = dtype, .op = ANYNPU_MAX, .edit = add_nans});
    check(", with NaN", {.dtype = dtype, .op = ANYNPU_MIN, .edit = add_nans});
    if (!is_half(dtype)) continue;
    // Each 1 is lost if it is added in the half type.
    const auto lose_ones = [&](std::vector<Values>& values) {
      for (Values& input : values) input.assign(kCount, 1);
      values[0].assign(kCount, 2 / epsilon(dtype));
    };
    check(", rounded once", {.dtype = dtype, .inputs = 5, .edit = lose_ones});
  }
  check(", weighted by almost 1", {.dtype = ANYNPU_FLOAT64, .weights = {1, 1 + 0x1p-40}});
  check(", past 2^53", {.dtype = ANYNPU_INT64, .edit = [](std::vector<Values>& values) {
                          for (Number& value : values[0]) value += 0x1p61L;
                        }});
}

struct MatmulCase {
  anynpu_dtype dtype;
  int64_t m = 19;
  int64_t k = 301;
  int64_t n = 23;
  Layout x_layout = Layout::kContiguous;
  Layout w_layout = Layout::kContiguous;
  int bias_dims = 0;
  std::vector<double> scalars;
  anynpu_dtype output_dtype = dtype;
  int64_t batch = 0;
  Number magnitude = 1;  // of x and w; a power of two
};

void check_matmul(Target& target, const MatmulCase& spec) {
  const auto [m, k, n] = std::tuple(spec.m, spec.k, spec.n);
  const auto values = [&](int64_t count, uint64_t seed) {
    Values all = random_values(spec.dtype, std::max<int64_t>(spec.batch, 1) * count, seed);
    for (Number& value : all) value *= spec.magnitude;
    return all;
  };
  const auto shape = [&](int64_t rows, int64_t columns) {
    return spec.batch > 0 ? Shape{spec.batch, rows, columns} : Shape{rows, columns};
  };
  Arena& arena = target.fresh_arena();
  std::vector inputs{arena.tensor(spec.dtype, shape(m, k), values(m * k, 10), spec.x_layout),
                     arena.tensor(spec.dtype, shape(k, n), values(k * n, 20), spec.w_layout)};
  if (spec.bias_dims > 0) {
    const Values bias = random_values(spec.dtype, spec.bias_dims == 2 ? m * n : n, 30);
    inputs.push_back(arena.tensor(spec.dtype, spec.bias_dims == 2 ? Shape{m, n} : Shape{n}, bias));
  }
  const Tensor y = arena.tensor(spec.output_dtype, shape(m, n));
  target.check(make_op(ANYNPU_OP_MATMUL, inputs, {&y, 1}, ANYNPU_SUM, spec.scalars));
}

void check_matmuls(Section& section, Target& target) {
  const auto check = [&](const std::string& what, const MatmulCase& spec) {
    section.check(
        std::format("matmul {} {}x{}x{}{}", name_of(spec.dtype), spec.m, spec.k, spec.n, what),
        [&] { check_matmul(target, spec); });
  };
  for (const anynpu_dtype dtype : kMatmulDtypes) {
    for (const Layout x : kLayouts) {
      for (const Layout w : kLayouts) {
        check(std::format(", x {}, w {}", name_of(x), name_of(w)),
              {.dtype = dtype, .x_layout = x, .w_layout = w});
      }
    }
    check("", {dtype, 1, 1, 1});
    check("", {dtype, 1, 130, 257});
    check("", {dtype, 131, 64, 129});
    check("", {dtype, 3, 0, 5});
    check(", bias", {.dtype = dtype, .k = 0, .bias_dims = 1});
    check(", bias", {.dtype = dtype, .bias_dims = 1});
    check(", alpha", {.dtype = dtype, .scalars = {0.5, 0}});
    check(", alpha, beta, bias", {.dtype = dtype, .bias_dims = 1, .scalars = {-2, 0.5}});
    check(", alpha, beta, whole bias", {.dtype = dtype, .bias_dims = 2, .scalars = {0.5, 2}});
    // No scalar and no product on its way may be rounded to a half type, or taken for 0.
    check(", large alpha", {.dtype = dtype, .m = 1, .k = 1, .n = 1, .scalars = {66000, 0}});
    for (const int bias_dims : {0, 1}) {
      check(bias_dims != 0 ? ", small alpha, bias" : ", small alpha",
            {.dtype = dtype, .bias_dims = bias_dims, .scalars = {0x1p-24, 1}, .magnitude = 1024});
    }
    check(", batch", {.dtype = dtype, .batch = 3});
    if (!is_half(dtype)) continue;
    check(", to float32", {.dtype = dtype, .output_dtype = ANYNPU_FLOAT32});
    check(", w transposed, to float32",
          {.dtype = dtype, .w_layout = Layout::kTransposed, .output_dtype = ANYNPU_FLOAT32});
    check(", bias, to float32", {.dtype = dtype, .bias_dims = 1, .output_dtype = ANYNPU_FLOAT32});
  }
}

}  // namespace

void check_ops(Section& section, Target& target) {
  for (const anynpu_dtype dtype : kSampleDtypes) {
    for (int number = 0; const Sample& sample : samples(dtype)) {
      section.check(std::format("sample {} {} to {} #{}", sample.name, name_of(dtype),
                                name_of(sample.output.dtype), ++number),
                    [&] { check_sample(target, sample); });
    }
  }
  check_copies_and_fills(section, target);
  check_eltwises(section, target);
  check_matmuls(section, target);
}

}  // namespace anynpu::conformance
