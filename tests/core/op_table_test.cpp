// What a row of the op table gives, also for kinds of slots that no op has yet.
#include "anynpu/ops.h"
#include "ops/rules.h"
#include "tests/core/scratch.h"

namespace anynpu::test {
namespace {

using testing::HasSubstr;

std::string described(const std::vector<Tensor>& tensors) {
  std::vector<std::string> texts(tensors.size());
  std::ranges::transform(tensors, texts.begin(), [](const Tensor& t) { return describe(t); });
  return join(texts);
}

TEST(OpTable, InfersOutputsFromInputsWithoutData) {
  const std::array matrices{contiguous_tensor(nullptr, ANYNPU_FLOAT16, {2, 64}),
                            contiguous_tensor(nullptr, ANYNPU_FLOAT16, {64, 5})};
  EXPECT_EQ(described(infer_outputs(make_op(ANYNPU_OP_ALL_GATHER_MATMUL, matrices, {}), 3)),
            "float16[6, 5], float16[6, 64]");
  const Tensor wide{.dtype = ANYNPU_FLOAT32};
  EXPECT_EQ(described(infer_outputs(make_op(ANYNPU_OP_MATMUL, matrices, {&wide, 1}))),
            "float32[2, 5]");
  EXPECT_EQ(described(infer_outputs(make_op(ANYNPU_OP_MX_QUANTIZE, {matrices.data(), 1}, {}))),
            "float4_e2m1fn_x2[2, 32], float8_e8m0fnu[2, 2]");
}

TEST(OpTable, ChecksOptionalAndUpdatedSlotsAndAttributes) {
  const OpRules rules{[](Inference& call) {
    call.output(ANYNPU_FLOAT32, shape_of(call.op.inputs[0]));
    call.output(ANYNPU_FLOAT32, {});
    call.output(ANYNPU_FLOAT32, std::array<int64_t, 1>{1});
  }};
  const OpRow row{.name = "step",
                  .inputs = {{"parameter"}},
                  .outputs = {{"parameter", OpSlot::kUpdated},
                              {"norm", OpSlot::kOptional},
                              {"count", OpSlot::kOptional}},
                  .attributes = {{"rate", OpAttribute::kReal}},
                  .rules = &rules};
  std::array<float, 4> memory{};
  const Tensor parameter = contiguous_tensor(memory.data(), ANYNPU_FLOAT32, {2});
  const Tensor other = contiguous_tensor(&memory[2], ANYNPU_FLOAT32, {2});
  const Tensor absent = contiguous_tensor(nullptr, ANYNPU_FLOAT32, {0});
  const auto check = [&](const std::vector<Tensor>& outputs, const std::vector<double>& scalars) {
    check_op(row, make_op({}, {&parameter, 1}, outputs, ANYNPU_SUM, scalars), 1);
  };
  EXPECT_NO_THROW(check({parameter}, {0.1}));
  EXPECT_NO_THROW(check({parameter, absent, slice(other, 0, 0, 1)}, {0.1}));
  EXPECT_THAT(error_of([&] { check({parameter, absent, other}, {0.1}); }),
              HasSubstr("step: count is float32[2]; expected the shape [1]"));
  EXPECT_THAT(error_of([&] { check({other}, {0.1}); }), HasSubstr("parameter is updated in place"));
  EXPECT_THAT(error_of([&] { check({}, {0.1}); }),
              HasSubstr("got 0 outputs; expected (parameter, norm?, count?)"));
  EXPECT_THAT(error_of([&] { check({parameter}, {}); }), HasSubstr("got 0 scalars; expected 1"));
}

}  // namespace
}  // namespace anynpu::test
