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
constexpr auto kKernelNames = std::to_array<std::string_view>(
    {"copy", "add", "maximum", "minimum", "multiply", "scale", "conversion", "matmul"});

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

class Examination {
 public:
  explicit Examination(cnnlHandle_t handle) : handle_(handle) {
    call(&Cnnl::cnnlSetQueue, handle, queue_.get());
  }
  Examination(const Examination&) = delete;
  Examination& operator=(const Examination&) = delete;
  ~Examination() {
    warn_on_failure([&] { call(&Cnrt::cnrtQueueSync, queue_.get()); });
  }

  bool passes(Ability ability) {
    const anynpu_dtype dtype = ability.dtype;
    const double big = big_value(dtype);
    const double odd = dtype == ANYNPU_INT32 ? 1 : kNaN;
    const auto pair = [&](const Values& a, const Values& b) {
      return std::vector{tensor(dtype, {3}, a), tensor(dtype, {3}, b)};
    };
    switch (ability.kernel) {
      case Kernel::kCopy:
        return gives(ANYNPU_OP_COPY, {transposed(tensor(dtype, {2, 2}, {1, 2, 3, big}))}, dtype,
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
        return folds(ANYNPU_SUM, {tensor(dtype, {3}, {big, -0.0, 3})}, {big / 2, -0.0, 1.5}, {0.5});
      case Kernel::kConvert:
        return converts(dtype);
      case Kernel::kMatmul:
        return multiplies(dtype);
    }
    return false;
  }

 private:
  bool converts(anynpu_dtype half) {
    const double big = big_value(half);
    const Values exact{big + 2, -0.0, 0x1p-24, kInfinity, kNaN};
    const Values ties{big + 1, big + 3, -0.0, 0x1p-24, kNaN};
    return gives(ANYNPU_OP_COPY, {tensor(half, {5}, exact)}, ANYNPU_FLOAT32, exact) &&
           gives(ANYNPU_OP_COPY, {tensor(ANYNPU_FLOAT32, {5}, ties)}, half,
                 {big, big + 4, -0.0, 0x1p-24, kNaN});
  }

  bool multiplies(anynpu_dtype dtype) {
    const double big = big_value(dtype);
    const Tensor x = tensor(dtype, {2, 3}, {big, 1, 1, 1, 2, 3});
    const Tensor w = tensor(dtype, {3, 2}, {1, 0, 1, 1, 1, -2});
    const Tensor x_by_columns = transposed(tensor(dtype, {3, 2}, {big, 1, 1, 2, 1, 3}));
    const Tensor w_by_columns = transposed(tensor(dtype, {2, 3}, {1, 1, 1, 0, 1, -2}));
    const Tensor bias = tensor(dtype, {2}, {4, 1});
    const Values product{big + 2, -1, 6, -4};
    return gives(ANYNPU_OP_MATMUL, {x, w_by_columns}, dtype, product) &&
           gives(ANYNPU_OP_MATMUL, {x, w}, ANYNPU_FLOAT32, product) &&
           gives(ANYNPU_OP_MATMUL, {x_by_columns, w, bias}, dtype, {2 * big, -3, 8, -9}, {2, -1});
  }

  bool folds(anynpu_reduce_op reduce, const std::vector<Tensor>& inputs, const Values& expected,
             const Values& scalars = {}) {
    return gives(ANYNPU_OP_ELTWISE, inputs, inputs[0].dtype, expected, scalars, reduce);
  }

  bool gives(anynpu_op_kind kind, const std::vector<Tensor>& inputs, anynpu_dtype dtype,
             const Values& expected, const Values& scalars = {},
             anynpu_reduce_op reduce = ANYNPU_SUM) {
    // NaN beforehand shows a kernel that reads its output although beta is 0.
    const Values unset(expected.size(), dtype == ANYNPU_INT32 ? -1 : kNaN);
    const Tensor out = kind == ANYNPU_OP_MATMUL || inputs[0].dims == 2
                           ? tensor(dtype, {2, 2}, unset)
                           : tensor(dtype, {std::ssize(expected)}, unset);
    const Op op = make_op(kind, inputs, {&out, 1}, reduce, scalars);
    const anynpu_call launch{.stream = queue_.get(), .user = this, .workspace = workspace};
    run_kernel(ability_for(op).value().kernel, op, handle_, launch);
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
    add(Kernel::kConvert, is_half(dtype));
    add(Kernel::kMatmul, is_float(dtype));
  }
  return abilities;
}

std::string wrong_answer(Ability ability, int device) {
  return std::format("CNNL gave a wrong answer to a known {} {} on MLU {}", name_of(ability.dtype),
                     kKernelNames.at(static_cast<size_t>(ability.kernel)), device);
}

}  // namespace

std::set<Ability> prove_abilities(int device, cnnlHandle_t handle) {
  Examination examination(handle);
  std::set<Ability> proved;
  for (const Kernel kernel : {Kernel::kCopy, Kernel::kAdd, Kernel::kMaximum, Kernel::kMatmul}) {
    const Ability ability{kernel, ANYNPU_FLOAT32};
    if (!examination.passes(ability)) {
      fail(ANYNPU_UNAVAILABLE,
           "{}. This release may number its options differently; a build with "
           "ANYNPU_CHECK_NEUWARE shows where.",
           wrong_answer(ability, device));
    }
    proved.insert(ability);
  }
  for (const Ability ability : optional_abilities(device)) {
    try {
      if (proved.contains(ability) || examination.passes(ability)) {
        proved.insert(ability);
      } else {
        support::log(ANYNPU_LOG_WARNING, wrong_answer(ability, device) + "; it is not used");
      }
    } catch (const Declined& declined) {
      support::log(ANYNPU_LOG_DEBUG, declined.what());
    }
  }
  return proved;
}

}  // namespace anynpu::cambricon
