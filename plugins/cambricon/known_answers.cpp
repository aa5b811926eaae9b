#include "plugins/cambricon/known_answers.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <vector>

namespace anynpu::cambricon {
namespace {

using Values = std::vector<double>;
using Shape = std::initializer_list<int64_t>;

constexpr double kNaN = std::numeric_limits<double>::quiet_NaN();
constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr auto kKernelNames =
    std::to_array<std::string_view>({"copy", "add", "maximum", "minimum", "multiply", "scale",
                                     "cast", "matmul", "matmul with bias"});

// In the low bytes of a word. All values here are exact in their dtype.
uint32_t encode(double value, anynpu_dtype dtype) {
  if (dtype == ANYNPU_INT32) return static_cast<int32_t>(value);
  if (dtype == ANYNPU_FLOAT16) return std::bit_cast<uint16_t>(_Float16(float(value)));
  return std::bit_cast<uint32_t>(float(value)) >> (dtype == ANYNPU_BFLOAT16 ? 16U : 0U);
}

bool is_nan(uint32_t bits, anynpu_dtype dtype) {
  return dtype != ANYNPU_INT32 && (bits & ~encode(-0.0, dtype)) > encode(kInfinity, dtype);
}

// Adding 1 to this is lost in a half type but not in a float32 accumulator. For the 32-bit types
// it has a bit that TF32, or float32, would drop.
double big_value(anynpu_dtype dtype) {
  switch (dtype) {
    case ANYNPU_FLOAT16:
      return 0x1p11;
    case ANYNPU_BFLOAT16:
      return 0x1p8;
    case ANYNPU_FLOAT32:
      return 0x1p20 + 1;
    default:
      return 0x1p24 + 1;
  }
}

// The known answers of one ability. Its own queue keeps a failed kernel from spoiling the others.
class Examination {
 public:
  Examination(Ability ability, cnnlHandle_t handle) : ability_(ability), handle_(handle) {
    call(&Cnnl::cnnlSetQueue, handle, queue_.get());
  }
  Examination(const Examination&) = delete;
  Examination& operator=(const Examination&) = delete;
  ~Examination() {
    warn_on_failure([&] { call(&Cnrt::cnrtQueueSync, queue_.get()); });
  }

  bool passes() {
    const anynpu_dtype dtype = ability_.input;
    const double big = big_value(dtype);
    const double odd = dtype == ANYNPU_INT32 ? 1 : kNaN;
    const auto pair = [&](const Values& a, const Values& b) {
      return std::vector{tensor(dtype, {3}, a), tensor(dtype, {3}, b)};
    };
    switch (ability_.kernel) {
      case Kernel::kCopy:
        return gives(ANYNPU_OP_COPY, {transposed(tensor(dtype, {2, 2}, {1, 2, 3, big}))},
                     {1, 3, 2, big});
      case Kernel::kAdd:
        return folds(ANYNPU_SUM, pair({big, odd, -3}, {2, 4, -7}), {big + 2, odd + 4, -10}) &&
               (dtype == ANYNPU_INT32 ||
                folds(ANYNPU_SUM, pair({big, 1, -3}, {2, 4, -7}), {2 * big - 2, -2, 1}, {2, -1}));
      case Kernel::kMaximum:
        return folds(ANYNPU_MAX, pair({big, odd, -3}, {2, 0, odd}), {big, odd, odd});
      case Kernel::kMinimum:
        return folds(ANYNPU_MIN, pair({-big, odd, 3}, {2, 4, odd}), {-big, odd, odd});
      case Kernel::kMultiply:
        return folds(ANYNPU_PRODUCT, pair({big, odd, -3}, {2, 4, -7}), {2 * big, odd, 21});
      case Kernel::kScale:
      case Kernel::kCast:
        if (ability_.output != dtype) return is_half(dtype) ? widens() : narrows();
        return folds(ANYNPU_SUM, {tensor(dtype, {3}, {big, -0.0, 3})}, {big / 2, -0.0, 1.5}, {0.5});
      case Kernel::kMatmul:
      case Kernel::kMatmulWithBias:
        return multiplies();
    }
    return false;
  }

 private:
  bool widens() {
    const anynpu_dtype half = ability_.input;
    const double largest = half == ANYNPU_FLOAT16 ? 65504 : 0x1.FEp127;
    const Values exact{big_value(half) + 2, -0.0, 0x1p-24, largest, kInfinity, -kInfinity, kNaN};
    return gives(ANYNPU_OP_COPY, {tensor(half, {7}, exact)}, exact);
  }

  bool narrows() {
    const double big = big_value(ability_.output);
    constexpr double kOverflows = std::numeric_limits<float>::max();
    const Values wide{big + 1, big + 3, -0.0, 0x1p-24, kOverflows, -kInfinity, kNaN};
    return gives(ANYNPU_OP_COPY, {tensor(ANYNPU_FLOAT32, {7}, wide)},
                 {big, big + 4, -0.0, 0x1p-24, kInfinity, -kInfinity, kNaN});
  }

  bool multiplies() {
    const anynpu_dtype dtype = ability_.input;
    const double big = big_value(dtype);
    const Tensor x = tensor(dtype, {2, 3}, {big, 1, 1, 1, 2, 3});
    const Tensor w = tensor(dtype, {3, 2}, {1, 0, 1, 1, 1, -2});
    if (ability_.kernel == Kernel::kMatmulWithBias) {
      return gives(ANYNPU_OP_MATMUL, {x, w, tensor(dtype, {2}, {4, 1})}, {2 * big, -3, 8, -9},
                   {2, -1});
    }
    const Tensor x_by_columns = transposed(tensor(dtype, {3, 2}, {big, 1, 1, 2, 1, 3}));
    const Tensor w_by_columns = transposed(tensor(dtype, {2, 3}, {1, 1, 1, 0, 1, -2}));
    const Values product{big + 2, -1, 6, -4};
    // This sum is lost if a float32 output passes through the inputs' type.
    const auto keeps_odd_sum = [&] {
      return gives(ANYNPU_OP_MATMUL, {tensor(dtype, {2, 3}, {big, 1, 0, 1, 2, 3}), w},
                   {big + 1, 1, 6, -4});
    };
    return gives(ANYNPU_OP_MATMUL, {x, w_by_columns}, product) &&
           gives(ANYNPU_OP_MATMUL, {x_by_columns, w}, product) &&
           (ability_.output == dtype || keeps_odd_sum());
  }

  bool folds(anynpu_reduce_op reduce, const std::vector<Tensor>& inputs, const Values& expected,
             const Values& scalars = {}) {
    return gives(ANYNPU_OP_ELTWISE, inputs, expected, scalars, reduce);
  }

  bool gives(anynpu_op_kind kind, const std::vector<Tensor>& inputs, const Values& expected,
             const Values& scalars = {}, anynpu_reduce_op reduce = ANYNPU_SUM) {
    const anynpu_dtype dtype = ability_.output;
    // NaN beforehand shows a kernel that reads its output although beta is 0.
    const Values unset(expected.size(), dtype == ANYNPU_INT32 ? -1 : kNaN);
    const Tensor out = kind == ANYNPU_OP_MATMUL || inputs[0].dims == 2
                           ? tensor(dtype, {2, 2}, unset)
                           : tensor(dtype, {std::ssize(expected)}, unset);
    const Op op = make_op(kind, inputs, {&out, 1}, reduce, scalars);
    const anynpu_call launch{.stream = queue_.get(), .user = this, .workspace = workspace};
    run_kernel(ability_.kernel, op, handle_, launch);
    call(&Cnrt::cnrtQueueSync, queue_.get());

    std::vector<std::byte> bytes(extent_bytes(out));
    call(&Cnrt::cnrtMemcpy, bytes.data(), out.data, bytes.size(), cnrtMemcpyDevToHost);
    for (size_t i = 0; i < expected.size(); ++i) {
      uint32_t bits = 0;
      std::memcpy(&bits, &bytes[i * size_of(dtype)], size_of(dtype));
      if (std::isnan(expected[i]) ? !is_nan(bits, dtype) : bits != encode(expected[i], dtype)) {
        return false;
      }
    }
    return true;
  }

  Tensor tensor(anynpu_dtype dtype, Shape shape, const Values& values) {
    std::vector<std::byte> bytes(values.size() * size_of(dtype));
    for (size_t i = 0; i < values.size(); ++i) {
      const uint32_t bits = encode(values[i], dtype);
      std::memcpy(&bytes[i * size_of(dtype)], &bits, size_of(dtype));
    }
    void* data = workspace(this, bytes.size());
    call(&Cnrt::cnrtMemcpy, data, bytes.data(), bytes.size(), cnrtMemcpyHostToDev);
    return contiguous_tensor(data, dtype, shape);
  }

  static void* workspace(void* self, size_t bytes) {
    return static_cast<Examination*>(self)->memory_.emplace_back(bytes).get();
  }

  Ability ability_;
  cnnlHandle_t handle_;
  std::vector<DeviceMemory> memory_;
  Queue queue_;
};

std::vector<Ability> optional_abilities(int device) {
  std::vector<Ability> abilities;
  std::vector dtypes{ANYNPU_FLOAT32, ANYNPU_INT32, ANYNPU_FLOAT16};
  if (device_attribute(cnrtAttrBF16ComputingSupported, device) != 0) {
    dtypes.push_back(ANYNPU_BFLOAT16);
  }
  for (const anynpu_dtype dtype : dtypes) {
    const auto add = [&](Kernel kernel, bool applies = true) {
      if (applies) abilities.push_back({kernel, dtype});
    };
    add(Kernel::kAdd);
    add(Kernel::kMaximum);
    add(Kernel::kMinimum, neuware().cnnlMinimum && neuware().cnnlGetMinimumWorkspaceSize);
    add(Kernel::kMultiply, neuware().cnnlMulN && dtype == ANYNPU_FLOAT32);
    add(Kernel::kScale, is_float(dtype));
    add(Kernel::kMatmul, is_float(dtype));
    add(Kernel::kMatmulWithBias, is_float(dtype));
    if (!is_half(dtype)) continue;
    abilities.push_back({Kernel::kScale, dtype, ANYNPU_FLOAT32});
    abilities.push_back({Kernel::kScale, ANYNPU_FLOAT32, dtype});
    abilities.push_back({Kernel::kMatmul, dtype, ANYNPU_FLOAT32});
  }
  return abilities;
}

std::string describe(Ability ability, int device) {
  const std::string output =
      ability.output != ability.input ? std::format(" to {}", name_of(ability.output)) : "";
  return std::format("{}{} {} on MLU {}", name_of(ability.input), output,
                     kKernelNames.at(static_cast<size_t>(ability.kernel)), device);
}

void prove_required(Ability ability, int device, cnnlHandle_t handle) {
  if (Examination(ability, handle).passes()) return;
  fail(ANYNPU_UNAVAILABLE,
       "CNNL gave a wrong answer to a known {}. This release may number its options differently; "
       "a build with ANYNPU_CHECK_NEUWARE shows where.",
       describe(ability, device));
}

bool prove_optional(Ability ability, int device, cnnlHandle_t handle) {
  const auto leave_out = [&](anynpu_log_level level, std::string_view reason) {
    support::log(level,
                 std::format("CNNL's {} is not used: {}", describe(ability, device), reason));
    return false;
  };
  try {
    // The MLU300 is expected to fail this one, and has a cast for the purpose.
    const bool has_alternative = ability == kWidenByScaling;
    return Examination(ability, handle).passes() ||
           leave_out(has_alternative ? ANYNPU_LOG_DEBUG : ANYNPU_LOG_WARNING,
                     "it gave a wrong answer to a known problem");
  } catch (const Declined& declined) {
    return leave_out(ANYNPU_LOG_DEBUG, declined.what());
  } catch (const Error& error) {
    // Neither a lack of memory nor a card that has stopped working says anything of this kernel.
    if (error.status() == ANYNPU_OUT_OF_MEMORY) throw;
    prove_required({Kernel::kCopy, ANYNPU_FLOAT32}, device, handle);
    return leave_out(ANYNPU_LOG_WARNING, error.what());
  }
}

}  // namespace

std::set<Ability> prove_abilities(int device, cnnlHandle_t handle) {
  std::set<Ability> proved;
  for (const Kernel kernel : {Kernel::kCopy, Kernel::kAdd, Kernel::kMaximum, Kernel::kMatmul}) {
    prove_required({kernel, ANYNPU_FLOAT32}, device, handle);
    proved.insert({kernel, ANYNPU_FLOAT32});
  }
  for (const Ability ability : optional_abilities(device)) {
    if (!proved.contains(ability) && prove_optional(ability, device, handle))
      proved.insert(ability);
  }
  if (!proved.contains(kWidenByScaling) && neuware().cnnlCastDataType &&
      prove_optional(kWidenByCast, device, handle)) {
    proved.insert(kWidenByCast);
  }
  return proved;
}

}  // namespace anynpu::cambricon
